// Copies megabytes that this core will not look at again.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace feedline {

// An ordinary store first reads the line that it overwrites, and evicts what a decoder has in the cache. These do
// neither. memcpy uses them only for sizes near that of the last cache, and ARM cores switch to them by themselves.
inline void streaming_copy(uint8_t* to, const uint8_t* from, size_t size) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kLine = 64, kAhead = 2048;
  done = std::min(-reinterpret_cast<uintptr_t>(to) % kLine, size);
  std::copy_n(from, done, to);
  for (; size - done >= kLine; done += kLine) {
    __builtin_prefetch(from + std::min(done + kAhead, size));
    for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at));
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), bytes);
    }
  }
  _mm_sfence();
#endif
  std::copy_n(from + done, size - done, to + done);
}

}  // namespace feedline
