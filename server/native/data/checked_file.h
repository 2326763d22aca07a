// Copies ranges out of a mapped file that has a checksum for each chunk. cache/checked_files.py describes the format.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mapping.h"
#include "span.h"

namespace feedline {

// Two cache lines, so that checking a table's row fetches little memory that copying it would not.
constexpr size_t kChunkBytes = 128;
constexpr size_t kChunksPerBlock = (4 << 20) / kChunkBytes;

constexpr size_t chunks_in(size_t bytes) { return (bytes + kChunkBytes - 1) / kChunkBytes; }

struct CheckedFile {
  const MappedFile& content;
  const MappedFile& checksums;  // It has one for each chunk, from the `first_checksum` on.
  size_t first_checksum;
  Span<const uint32_t> seeds;  // One for each block.
};

struct ByteRanges {
  const int64_t* offsets;
  const int64_t* sizes;  // If this is null, every range has `width` bytes.
  int64_t width;
  size_t count;

  int64_t size(size_t index) const { return sizes ? sizes[index] : width; }
};

// Copies ranges to `out`, end to end. Returns false if a chunk that they touch is damaged. It checks its own copy of
// each chunk, so the file may change at any moment. Throws std::out_of_range unless the ranges lie within the file and
// fill `out`.
bool copy_checked(const CheckedFile& file, const ByteRanges& ranges, Span<uint8_t> out);

}  // namespace feedline
