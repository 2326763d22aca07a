#include "snappy.h"

#include <algorithm>
#include <stdexcept>

namespace feedline {

constexpr int64_t kSpacing = 256;

std::vector<SnappyLiteral> snappy_restarts(const uint8_t* stream, int64_t size) {
  std::vector<SnappyLiteral> found;
  int64_t at = 0, made = 0;
  while (at < size && stream[at++] >= 0x80) continue;  // The size of the output comes first.
  while (at < size) {
    const int kind = stream[at] & 3, rest = stream[at] >> 2;
    const int width = kind == 0 ? std::max(rest - 59, 0) : 1 << (kind - 1);
    if (width >= size - at) throw std::invalid_argument("the stream ends within a tag");
    int64_t number = 0;
    for (int i = 0; i < width; ++i) number |= int64_t{stream[at + 1 + i]} << 8 * i;
    at += 1 + width;
    if (kind == 0) {
      const int64_t length = (width ? number : rest) + 1;
      if (length > size - at) throw std::invalid_argument("the stream ends within a literal");
      if (found.empty() || length >= kSpacing || made - found.back().start >= kSpacing) {
        found.push_back({made, made + length, at, made + length - 1});
      }
      at += length;
      made += length;
    } else {
      const int64_t source = made - (kind == 1 ? (rest >> 3) << 8 | number : number);
      while (!found.empty() && found.back().start > source) found.pop_back();
      if (found.empty()) throw std::invalid_argument("a copy begins before the stream");
      found.back().latest_restart = std::min(found.back().latest_restart, source);
      made += kind == 1 ? (rest & 7) + 4 : rest + 1;
    }
  }
  found.push_back({made, made, at, made});
  return found;
}

}  // namespace feedline
