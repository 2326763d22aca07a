// Reads samples from the cache's packs, whose format cache/packs.py describes. Whatever fails here is only reported as
// not read: Python then reads it again, and retries or repairs.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "checked_bytes.h"
#include "mapping.h"

namespace feedline {

constexpr size_t kRecordHeader = 12, kRecordFrame = 16;
constexpr size_t kCheckpointBytes = 4096;

// As PLACE in cache/packs.py. A sample's bytes count from the start of its head's data.
struct SamplePlace {
  int64_t offset;
  uint32_t head, body, head_crc, body_crc;

  uint64_t start() const { return static_cast<uint64_t>(offset) + kRecordHeader; }
  size_t body_offset() const { return head + kRecordFrame; }
  size_t span(bool with_body) const { return with_body ? body_offset() + body : head; }
};

// The packs of one cache, by number. Many threads use it at once.
class PackFiles {
 public:
  // No pack is mapped while the process has `most_mapped` files mapped.
  explicit PackFiles(size_t most_mapped) : most_mapped_(most_mapped) {}

  void add(std::string path);
  size_t size() const;
  int open(size_t pack) const;                            // Negative on failure.
  std::shared_ptr<const MappedFile> mapped(size_t pack);  // Null on failure.
  void unmap(size_t pack);
  // Begins to bring a sample's first bytes into the processor's cache, if its pack is mapped. It reads no file.
  void prefetch(size_t pack, const SamplePlace& place, bool with_body) const;

 private:
  struct Pack {
    std::string path;
    std::shared_ptr<const MappedFile> mapping;
  };

  const size_t most_mapped_;
  mutable std::mutex mutex_;
  std::vector<Pack> packs_;
};

// Copies samples out of mapped packs, or else reads them by system calls and keeps the last pack open.
class SampleReader {
 public:
  SampleReader(PackFiles& packs, bool mapped) : packs_(packs) {
    if (mapped) guard_.emplace();
  }
  ~SampleReader();
  SampleReader(const SampleReader&) = delete;
  SampleReader& operator=(const SampleReader&) = delete;

  // Writes `place.span(with_body)` bytes, and returns whether they pass their checksums.
  bool read(size_t pack, const SamplePlace& place, bool with_body, uint8_t* to);

 private:
  bool copy(size_t pack, const SamplePlace& place, bool with_body, uint8_t* to);

  PackFiles& packs_;
  std::optional<FaultGuard> guard_;
  size_t pack_ = 0;
  int descriptor_ = -1;
};

// A sample whose head has been read, and whose body is in memory but is checked only as it is used.
struct MappedSample {
  // Waits for the storage. Returns false if the pack cannot be mapped or read, or the head is damaged.
  bool load(PackFiles& packs, size_t number, const SamplePlace& where, const FaultGuard& guard);

  size_t pack = 0;
  std::shared_ptr<const MappedFile> file;
  SamplePlace place{};
  std::vector<uint8_t> head;
  size_t block = 1;                   // The body is checked in blocks of this size.
  std::vector<uint32_t> checkpoints;  // The checksum of the body up to each block's start, and then of all of it.
};

struct MappedSamples {
  std::shared_ptr<PackFiles> packs;
  std::vector<MappedSample> samples;
};

class MappedSampleReader final : public CheckedBytes {
 public:
  explicit MappedSampleReader(std::shared_ptr<const MappedSamples> slice) : slice_(std::move(slice)) {}
  const uint8_t* read(size_t sample, size_t offset, size_t size) override;

 private:
  const uint8_t* read_body(const MappedSample& sample, size_t offset, size_t size);

  const std::shared_ptr<const MappedSamples> slice_;
  const FaultGuard guard_;
  std::unique_ptr<uint8_t[]> copy_;
  size_t capacity_ = 0;
  const MappedSample* held_ = nullptr;  // The copy has the bytes from `begin_` to `end_` of this sample's body.
  size_t begin_ = 0, end_ = 0;
};

}  // namespace feedline
