// Lists where decompression can restart in a Snappy stream. sources/columnar/snappy.py has the reasons and a reference.
#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "../without_gil.h"
#include "module.h"

using namespace nb::literals;

namespace feedline {
namespace {

constexpr int64_t kSpacing = 256;

struct Literal {
  int64_t start, end, offset, latest_restart;
};

std::vector<Literal> restarts(const uint8_t* stream, int64_t size) {
  std::vector<Literal> found;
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

nb::bytes snappy_restarts(const nb::bytes& stream) {
  const auto* data = static_cast<const uint8_t*>(stream.data());
  const auto size = static_cast<int64_t>(stream.size());
  std::vector<Literal> found;
  {
    const WithoutGil released;
    found = restarts(data, size);
  }
  return nb::bytes(found.data(), found.size() * sizeof(Literal));
}

}  // namespace

void add_snappy(nb::module_& module) { module.def("snappy_restarts", snappy_restarts, "stream"_a); }

}  // namespace feedline
