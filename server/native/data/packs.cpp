#include "packs.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

#include "crc32c.h"

namespace feedline {
namespace {

constexpr size_t kPageBytes = 4096;  // No system has smaller ones.
constexpr size_t kLineBytes = 64;

size_t blocks_in(size_t size, size_t block) { return (size + block - 1) / block; }

uint32_t masked(uint32_t crc) { return (crc >> 15 | crc << 17) + 0xA282EAD8; }

// Takes the checkpoints from the record after the body. Without a sound one, the whole body is a single block.
void find_checkpoints(MappedSample& sample, const FaultGuard& guard) {
  const SamplePlace& place = sample.place;
  const size_t count = blocks_in(place.body, kCheckpointBytes), size = count * sizeof(uint32_t);
  const uint64_t start = place.start() + place.span(true) + kRecordFrame;
  std::vector<uint32_t>& checkpoints = sample.checkpoints;
  checkpoints.assign(count + 1, 0);

  uint32_t crc = 0, trailer = 0;
  const auto copy = [&] {
    crc = copy_with_crc32c(checkpoints.data() + 1, sample.file->data() + start, size);
    std::memcpy(&trailer, sample.file->data() + start + size, sizeof trailer);
  };
  if (sample.file->holds(start, size + sizeof trailer) && guard.survives(copy) && trailer == masked(crc) &&
      checkpoints.back() == place.body_crc) {
    sample.block = kCheckpointBytes;
  } else {
    sample.block = std::max<size_t>(place.body, 1);
    checkpoints = {0, place.body_crc};
  }
}

}  // namespace

void PackFiles::add(std::string path) {
  const std::lock_guard lock(mutex_);
  packs_.push_back({std::move(path), nullptr});
}

size_t PackFiles::size() const {
  const std::lock_guard lock(mutex_);
  return packs_.size();
}

int PackFiles::open(size_t pack) const {
  std::unique_lock lock(mutex_);
  if (pack >= packs_.size()) return -1;
  const std::string path = packs_[pack].path;
  lock.unlock();
  return ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
}

std::shared_ptr<const MappedFile> PackFiles::mapped(size_t pack) {
  std::shared_ptr<const MappedFile> mapping;  // This outlasts the lock, since unmapping is slow.
  std::unique_lock lock(mutex_);
  if (pack < packs_.size() && packs_[pack].mapping) return packs_[pack].mapping;
  lock.unlock();

  const int descriptor = MappedFile::count() < most_mapped_ ? open(pack) : -1;
  if (descriptor < 0) return nullptr;
  try {
    mapping = std::make_shared<MappedFile>(descriptor);
  } catch (const std::system_error&) {
  }
  close(descriptor);

  lock.lock();
  if (!packs_[pack].mapping) packs_[pack].mapping = mapping;
  return mapping;
}

void PackFiles::unmap(size_t pack) {
  std::shared_ptr<const MappedFile> mapping;
  const std::lock_guard lock(mutex_);
  if (pack < packs_.size()) mapping = std::move(packs_[pack].mapping);
}

void PackFiles::prefetch(size_t pack, const SamplePlace& place, bool with_body) const {
  const size_t size = std::min(place.span(with_body), kPageBytes);
  std::unique_lock lock(mutex_);
  if (pack >= packs_.size() || !packs_[pack].mapping || !packs_[pack].mapping->holds(place.start(), size)) return;
  const uint8_t* const bytes = packs_[pack].mapping->data() + place.start();
  lock.unlock();  // A prefetch does no harm if the pack is unmapped meanwhile.
  for (size_t at = 0; at < size; at += kLineBytes) __builtin_prefetch(bytes + at);
}

SampleReader::~SampleReader() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool SampleReader::read(size_t pack, const SamplePlace& place, bool with_body, uint8_t* to) {
  if (guard_ && copy(pack, place, with_body, to)) return true;
  if (descriptor_ < 0 || pack != pack_) {
    if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
    descriptor_ = packs_.open(pack_ = pack);
  }
  const size_t size = place.span(with_body);
  return descriptor_ >= 0 && pread(descriptor_, to, size, place.start()) == static_cast<ssize_t>(size) &&
         crc32c(to, place.head) == place.head_crc &&
         (!with_body || crc32c(to + place.body_offset(), place.body) == place.body_crc);
}

bool SampleReader::copy(size_t pack, const SamplePlace& place, bool with_body, uint8_t* to) {
  const std::shared_ptr<const MappedFile> file = packs_.mapped(pack);
  bool sound = false;
  const auto work = [&] {
    const uint8_t* const from = file->data() + place.start();
    const size_t body = place.body_offset();
    sound = copy_with_crc32c(to, from, place.head) == place.head_crc &&
            (!with_body || copy_with_crc32c(to + body, from + body, place.body) == place.body_crc);
  };
  if (file && file->holds(place.start(), place.span(with_body)) && guard_->survives(work) && sound) return true;
  packs_.unmap(pack);
  return false;
}

bool MappedSample::load(PackFiles& packs, size_t number, const SamplePlace& where, const FaultGuard& guard) {
  std::shared_ptr<const MappedFile> mapping = packs.mapped(number);
  bool sound = mapping && mapping->holds(where.start(), where.span(true));
  if (sound) {
    head.resize(where.head);
    const uint8_t* const bytes = mapping->data() + where.start();
    uint32_t crc = 0;
    const auto touch = [&] {
      crc = copy_with_crc32c(head.data(), bytes, where.head);
      const volatile uint8_t* const pages = bytes;
      const size_t size = where.span(true);
      for (size_t at = 0; at < size + kPageBytes; at += kPageBytes) pages[std::min(at, size - 1)];
    };
    sound = guard.survives(touch) && crc == where.head_crc;
  }
  if (!sound) {
    packs.unmap(number);  // The path may lead to a sound file by now.
    return false;
  }
  pack = number;
  file = std::move(mapping);
  place = where;
  find_checkpoints(*this, guard);
  return true;
}

const uint8_t* MappedSampleReader::read(size_t number, size_t offset, size_t size) {
  if (number >= slice_->samples.size()) return nullptr;
  static constexpr uint8_t kNothing = 0;
  if (size == 0) return &kNothing;
  const MappedSample& sample = slice_->samples[number];
  const SamplePlace& place = sample.place;
  const auto lies_in = [&](size_t start, size_t length) {
    return offset >= start && offset - start <= length && size <= length - (offset - start);
  };
  if (lies_in(0, place.head)) return sample.head.data() + offset;
  return lies_in(place.body_offset(), place.body) ? read_body(sample, offset - place.body_offset(), size) : nullptr;
}

const uint8_t* MappedSampleReader::read_body(const MappedSample& sample, size_t offset, size_t size) {
  const size_t block = sample.block, first = offset / block, last = blocks_in(offset + size, block);
  const size_t begin = first * block, end = std::min<size_t>(last * block, sample.place.body);
  const bool continues = held_ == &sample && begin_ <= begin && begin < end_;
  if (continues && end <= end_) return copy_.get() + (offset - begin_);

  const size_t kept = continues ? end_ - begin : 0;
  const size_t room = end - begin + kCheckpointBytes;  // The next strip of a picture may touch one block more.
  std::unique_ptr<uint8_t[]> larger(end - begin > capacity_ ? new uint8_t[room] : nullptr);
  if (kept) std::memmove(larger ? larger.get() : copy_.get(), copy_.get() + (begin - begin_), kept);
  if (larger) {
    copy_ = std::move(larger);
    capacity_ = room;
  }

  held_ = nullptr;
  const size_t from = begin + kept;
  const uint8_t* const body = sample.file->data() + sample.place.start() + sample.place.body_offset();
  uint32_t crc = sample.checkpoints[from / block];
  const auto copy = [&] { crc = copy_with_crc32c(copy_.get() + kept, body + from, end - from, crc); };
  if (!guard_.survives(copy) || crc != sample.checkpoints[last]) {
    slice_->packs->unmap(sample.pack);
    return nullptr;
  }
  held_ = &sample;
  begin_ = begin;
  end_ = end;
  return copy_.get() + (offset - begin);
}

}  // namespace feedline
