// How the image kernel, which is another module, reads pixels that still lie in the cache's files.
#pragma once

#include <cstddef>
#include <cstdint>

namespace feedline {

// Gives one thread the bytes of a slice's samples.
class CheckedBytes {
 public:
  static constexpr const char* kCapsuleName = "feedline.CheckedBytes";

  virtual ~CheckedBytes() = default;

  // Returns a copy of some of a sample's bytes that has passed its checksum, or null if they are damaged or do not
  // exist. The copy lasts until the next call. Reading a sample's bytes in ascending order copies each only once.
  virtual const uint8_t* read(size_t sample, size_t offset, size_t size) = 0;
};

}  // namespace feedline
