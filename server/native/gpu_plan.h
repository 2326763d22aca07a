// The CPU's part of decoding on a GPU: it checks each file, finds the runs of its window, and lays out the memory.
//
// The result is one upload, a few launches and the downloads. Whoever has the GPU queues them in that order.
#pragma once

#include <vector>

#include "device/photo.h"
#include "entropy.h"
#include "recipe.h"

namespace feedline::gpu {

// All the memory that a plan uses. Both parts are aligned to 16 bytes, and the GPU's has under 2 GiB.
struct Workspace {
  uint8_t* staging;  // On the host. What is written here is uploaded to the start of the GPU's part.
  size_t staging_size;
  uintptr_t device;
  size_t device_size;
};

struct Copy {
  uintptr_t host, device;
  size_t size;
};

struct Launch {
  const char* entry;  // In device/stages.h. Its arguments are the photos, which begin the GPU's memory, and `step`.
  int step;
  int threads;  // For each photo. Any number gives the same bytes.
  void (*as_loop)(const Photo* photos, int step, int count, int threads);
};

class Plan {
 public:
  enum class Outcome { kTaken, kForTheCpu, kFull };

  static constexpr int kMostPhotos = 256;

  explicit Plan(Workspace workspace);

  // Damaged and unusual files are for the CPU, and so is one that does not fit even alone. All recipes must have
  // equally many passes.
  Outcome add(const JpegSource& source, const Recipe& recipe, Entropy& entropy);

  int photos() const { return static_cast<int>(outputs_.size()); }
  Copy upload() const;
  const std::vector<Launch>& launches() const { return launches_; }
  std::vector<Copy> downloads() const;

  // Does all three on the CPU. The workspace's `device` must then be an address on the host.
  void run_as_loops() const;

  // After the downloads: whether the GPU has left a photo to the CPU after all, by its place among those taken.
  bool declined(int photo) const { return workspace_.staging[kDeclinedAt + photo]; }

 private:
  static constexpr size_t kDeclinedAt = kMostPhotos * sizeof(Photo);

  // In the GPU's memory, the uploads are followed by the outputs, which lie side by side so that one copy takes them
  // all. Everything in between the stages is taken from the end.
  struct Used {
    size_t uploads, outputs, scratch;
  };

  template <class Item>
  Array<Item> staged(const Item* items, size_t count);
  template <class Item>
  Array<Item> scratch(int64_t count);
  Array<uint8_t> output(Canvas out);
  template <class Item>
  Array<Item> at(size_t offset, size_t count) const;
  void check_room() const;

  bool describe(const JpegSource& source, const Recipe& recipe, Entropy& entropy);
  std::vector<Resize> lay_out_resizes(const std::vector<Pass>& passes, const Orientation& orientation,
                                      const Photo& photo, Canvas out);
  void count_threads(Photo photo, std::vector<Resize>& resizes);

  Workspace workspace_;
  Used used_;
  std::vector<Copy> outputs_;
  std::vector<Launch> launches_;
};

}  // namespace feedline::gpu
