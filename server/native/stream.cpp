#include "stream.h"

#include <algorithm>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace feedline {
namespace {

constexpr uint8_t kFirstRestart = 0xD0;

// Copies up to `size` bytes that come before a 0xFF, and counts them. It may read as far as `readable` bytes, and write
// a few more than it counts. Such stretches are too short to repay a call of memchr and one of memcpy.
size_t copy_plain(const uint8_t* from, size_t size, [[maybe_unused]] size_t readable, uint8_t* to) {
  size_t done = 0;
#ifdef __SSE2__
  const auto copy = [&](size_t at) {  // Gives a bit for each 0xFF among 16 bytes.
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + at), bytes);
    return static_cast<uint64_t>(_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(-1))));
  };
  for (; done + 64 <= readable; done += 64) {
    const uint64_t found = copy(done) | copy(done + 16) << 16 | copy(done + 32) << 32 | copy(done + 48) << 48;
    if (found || done + 64 >= size) return std::min(found ? done + __builtin_ctzll(found) : size, size);
  }
#endif
  const auto* const found = static_cast<const uint8_t*>(std::memchr(from + done, 0xFF, size - done));
  const size_t count = found ? found - from : size;
  std::memcpy(to + done, from + done, count - done);
  return count;
}

}  // namespace

void Stream::read(const Scan& scan, std::vector<Origin>* origins) {
  clear(scan.data.size);
  if (!append(scan, 0, scan.data.size, 0, origins)) throw BadSample("truncated", "the JPEG has no end marker");
  close();
}

void Stream::clear(size_t capacity) {
  data_ = scratch_.bytes(capacity + kPadding);
  size_ = 0;
  markers_.clear();
}

bool Stream::append(const Scan& scan, size_t begin, size_t end, int interval, std::vector<Origin>* origins) {
  const uint8_t *const data = scan.data.data, *const data_end = data + scan.data.size;
  bool ended = false;
  for (const uint8_t *next = data + begin, *const stop = data + end; next < stop && !ended;) {
    if (origins) origins->push_back({static_cast<uint32_t>(size_), static_cast<uint32_t>(next - data)});
    const size_t plain = copy_plain(next, stop - next, data_end - next, data_ + size_);
    size_ += plain;
    const uint8_t* mark = next + plain;
    if (mark == stop) break;
    while (mark != data_end && *mark == 0xFF) ++mark;
    if (mark == data_end) break;
    if (*mark == 0) {
      data_[size_++] = 0xFF;
    } else {
      markers_.push_back(bits());
      ended = !scan.has_restarts || *mark != kFirstRestart + interval++ % 8;
    }
    next = mark + 1;
    end_in_data_ = next - data;
  }
  return ended;
}

void Stream::close() { std::memset(data_ + size_, 0, kPadding); }

void Stream::trim() {
  scratch_.trim();
  trim_vector(markers_);
}

}  // namespace feedline
