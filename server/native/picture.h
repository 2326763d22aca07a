// The few types that every stage shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "device/basics.h"

namespace feedline {

constexpr int64_t kMaxPixels = 200'000'000;

// A fault of one sample, not of the caller. `reason` is one of feedline_server.core.errors.Reason.
struct BadSample : std::runtime_error {
  BadSample(const char* reason, const std::string& cause) : std::runtime_error(cause), reason(reason) {}
  const char* reason;
};

struct Bytes {
  const uint8_t* data;
  size_t size;
};

// RGB pixels that someone else owns.
template <class Byte>
struct View {
  Byte* data;
  int height;
  int width;
  ptrdiff_t stride;

  Byte* row(int y) const { return data + y * stride; }
  ptrdiff_t row_bytes() const { return ptrdiff_t{width} * kChannels; }
  View cut(Region region) const {
    return {row(region.rows.start) + ptrdiff_t{region.columns.start} * kChannels, region.rows.size, region.columns.size,
            stride};
  }
};

using Picture = View<const uint8_t>;
using Canvas = View<uint8_t>;

inline Picture finished(Canvas canvas) { return {canvas.data, canvas.height, canvas.width, canvas.stride}; }

// Keeps one huge image from raising a thread's memory for good, while a camera's photos reuse theirs.
constexpr size_t kKeptBytes = size_t{8} << 20;

template <class Item>
void trim_vector(std::vector<Item>& items) {
  if (items.capacity() * sizeof(Item) > kKeptBytes) items = std::vector<Item>();
}

// Uninitialized memory that is reused from image to image, since fresh pages cost a fault each.
class Scratch {
 public:
  uint8_t* bytes(size_t size) {
    if (size > capacity_) {
      release();
      memory_.reset(new uint8_t[size]);
      capacity_ = size;
    }
    return memory_.get();
  }

  template <class Item>
  Item* items(size_t count) {
    return reinterpret_cast<Item*>(bytes(count * sizeof(Item)));
  }

  Canvas canvas(int height, int width) {
    if (int64_t{height} * width > kMaxPixels) {
      throw BadSample("too_large", "the steps need a picture of more than 200 megapixels");
    }
    const ptrdiff_t stride = ptrdiff_t{width} * kChannels;
    return {bytes(static_cast<size_t>(height * stride)), height, width, stride};
  }

  void trim() {
    if (capacity_ > kKeptBytes) release();
  }

 private:
  void release() {
    memory_.reset();
    capacity_ = 0;
  }

  std::unique_ptr<uint8_t[]> memory_;
  size_t capacity_ = 0;
};

}  // namespace feedline
