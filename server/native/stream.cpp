#include "stream.h"

namespace feedline {
namespace {

constexpr uint8_t kFirstRestart = 0xD0;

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
    const auto* mark = static_cast<const uint8_t*>(std::memchr(next, 0xFF, stop - next));
    const size_t plain = (mark ? mark : stop) - next;
    std::memcpy(data_ + size_, next, plain);
    size_ += plain;
    if (!mark) break;
    while (mark != data_end && *mark == 0xFF) ++mark;
    if (mark == data_end) break;
    if (*mark == 0) {
      data_[size_++] = 0xFF;
    } else {
      markers_.push_back(bits());
      ended = !scan.has_restarts || *mark != kFirstRestart + interval++ % 8;
    }
    next = mark + 1;
  }
  return ended;
}

void Stream::close() { std::memset(data_ + size_, 0, kPadding); }

void Stream::trim() {
  scratch_.trim();
  trim_vector(markers_);
}

}  // namespace feedline
