#include "checked_file.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "crc32c.h"

namespace feedline {
namespace {

// Shuffled ranges each miss the processor's caches, so this many are asked for before they are needed.
constexpr size_t kRangesAhead = 24;

// A file that has a checksum for each of its chunks, and a seed for each of its blocks.
struct Chunks {
  const uint8_t* data;
  size_t size;
  const uint32_t* checksums;
  const uint32_t* seeds;
};

// Works in rounds: it notes some chunks, copies them, checks the copies together, and hands out what is wanted of them.
class ChunkCopier {
 public:
  ChunkCopier(const Chunks& file, uint8_t* out) : file_(file), out_(out) {}

  bool add(size_t offset, size_t size) {
    while (size) {
      if ((chunk_count_ == kRound || part_count_ == kRound) && !finish_round()) return false;
      const size_t first = offset / kChunkBytes, skipped = offset % kChunkBytes;
      if (chunk_count_ && chunks_[chunk_count_ - 1] == first) --chunk_count_;  // The last range ended in this chunk.
      const size_t count = std::min(size, (kRound - chunk_count_) * kChunkBytes - skipped);
      parts_[part_count_++] = {chunk_count_ * kChunkBytes + skipped, count};
      for (size_t chunk = first; chunk < chunks_in(offset + count); ++chunk) chunks_[chunk_count_++] = chunk;
      offset += count, size -= count;
    }
    return true;
  }

  bool finish_round() {
    uint32_t stored[kRound], found[kRound];
    const size_t whole_chunks = file_.size / kChunkBytes, rest = file_.size % kChunkBytes;
    for (size_t i = 0; i < chunk_count_; ++i) {
      uint8_t* to = copies_ + i * kChunkBytes;
      const uint8_t* from = file_.data + chunks_[i] * kChunkBytes;
      chunks_[i] < whole_chunks ? std::memcpy(to, from, kChunkBytes) : std::memcpy(to, from, rest);
      stored[i] = file_.checksums[chunks_[i]];
    }
    crc32c_of_chunks(copies_, chunk_count_ * kChunkBytes, kChunkBytes, found);
    for (size_t i = 0; i < chunk_count_; ++i) {
      const size_t chunk = chunks_[i];
      const uint32_t crc = chunk < whole_chunks ? found[i] : crc32c(copies_ + i * kChunkBytes, rest);
      if (crc + file_.seeds[chunk / kChunksPerBlock] + static_cast<uint32_t>(chunk) != stored[i]) return false;
    }
    for (size_t i = 0; i < part_count_; ++i) {
      std::memcpy(out_, copies_ + parts_[i].offset, parts_[i].size);
      out_ += parts_[i].size;
    }
    chunk_count_ = part_count_ = 0;
    return true;
  }

 private:
  static constexpr size_t kRound = 8;  // Rounds are short, so that checking goes on while later ranges are fetched.
  struct Part {
    size_t offset, size;
  };

  const Chunks file_;
  uint8_t* out_;
  size_t chunks_[kRound], chunk_count_ = 0;
  Part parts_[kRound];  // What is wanted of `copies_`.
  size_t part_count_ = 0;
  alignas(64) uint8_t copies_[kRound * kChunkBytes] = {};
};

bool ranges_fit(const ByteRanges& ranges, size_t size, size_t total) {
  for (size_t i = 0; i < ranges.count; ++i) {
    const uint64_t offset = ranges.offsets[i], length = ranges.size(i);  // Negative numbers become too large.
    if (offset > size || length > size - offset || length > total) return false;
    total -= length;
  }
  return total == 0;
}

bool copy_ranges(const Chunks& file, const ByteRanges& ranges, uint8_t* out) {
  ChunkCopier copier(file, out);
  for (size_t i = 0; i < ranges.count;) {
    // This stays here because GCC drops the calls of a function that only prefetches.
    if (const size_t ahead = i + kRangesAhead; ahead < ranges.count && ranges.size(ahead)) {
      const size_t start = ranges.offsets[ahead], first = start / kChunkBytes;
      const size_t last = (start + std::min<size_t>(ranges.size(ahead), kChunkBytes)) / kChunkBytes;
      for (const size_t chunk : {first, last}) {
        __builtin_prefetch(file.data + chunk * kChunkBytes);
        __builtin_prefetch(file.data + chunk * kChunkBytes + kChunkBytes / 2);
      }
      __builtin_prefetch(file.checksums + first);
    }
    const int64_t offset = ranges.offsets[i];
    int64_t size = ranges.size(i);
    while (++i < ranges.count && ranges.offsets[i] == offset + size) size += ranges.size(i);
    if (!copier.add(offset, size)) return false;
  }
  return copier.finish_round();
}

}  // namespace

bool copy_checked(const CheckedFile& file, const ByteRanges& ranges, Span<uint8_t> out) {
  if (!ranges_fit(ranges, file.content.size(), out.size)) throw std::out_of_range("a range lies outside the file");

  // Files that were cut or extended just before they were mapped do not have the sizes that their manifest gives.
  const size_t count = chunks_in(file.content.size());
  const Span<const uint32_t> sums{reinterpret_cast<const uint32_t*>(file.checksums.data()),
                                  file.checksums.size() / sizeof(uint32_t)};
  if (!sums.has(file.first_checksum, count) || count > file.seeds.size * kChunksPerBlock) return false;
  const Chunks chunks{file.content.data(), file.content.size(), sums.data + file.first_checksum, file.seeds.data};
  bool sound = false;
  return FaultGuard().survives([&] { sound = copy_ranges(chunks, ranges, out.data); }) && sound;
}

}  // namespace feedline
