// Lists where decompression can restart in a Snappy stream. sources/columnar/snappy.py has the reasons and a reference.
#pragma once

#include <cstdint>
#include <vector>

namespace feedline {

struct SnappyLiteral {
  int64_t start, end;  // In the output.
  int64_t offset;      // In the stream.
  int64_t latest_restart;
};

// The last literal is an empty one at the stream's end. Throws std::invalid_argument if the stream is damaged.
std::vector<SnappyLiteral> snappy_restarts(const uint8_t* stream, int64_t size);

}  // namespace feedline
