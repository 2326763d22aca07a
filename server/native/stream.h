// A scan's bits, or pieces of them, with no stuffing and no markers.
//
// In a file, a zero follows each data byte of 0xFF, to tell it from a marker. One copy spares the readers that test.
#pragma once

#include <cstring>
#include <vector>

#include "scan.h"

namespace feedline {

// At least 57 bits from `position` on, from the top bit down.
inline uint64_t bits_at(const uint8_t* stream, size_t position) {
  uint64_t word;
  std::memcpy(&word, stream + position / 8, sizeof word);
  if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) word = __builtin_bswap64(word);
  return word << position % 8;
}

class Stream {
 public:
  static constexpr size_t kPadding = 8704;

  // From here on, the stream's bytes and those of the scan's data go in step again.
  struct Origin {
    uint32_t in_stream, in_data;
  };

  // Takes the whole scan. Throws BadSample.
  void read(const Scan& scan, std::vector<Origin>* origins = nullptr);

  // Makes room for pieces of that many bytes in all.
  void clear(size_t capacity);

  // Adds the bytes of the data from `begin` to `end`, the first of which belongs to restart interval `interval`.
  // True if it met the scan's end.
  bool append(const Scan& scan, size_t begin, size_t end, int interval, std::vector<Origin>* origins = nullptr);

  // Follows the last piece with kPadding zeros, which readers may run into.
  void close();

  const uint8_t* data() const { return data_; }
  uint32_t bits() const { return static_cast<uint32_t>(size_ * 8); }

  // Where each restart marker was, and the marker that ends the scan, in bits.
  const std::vector<uint32_t>& markers() const { return markers_; }

  // Just beyond the marker, after an `append` that met the scan's end.
  size_t end_in_data() const { return end_in_data_; }

  void trim();

 private:
  Scratch scratch_;
  uint8_t* data_ = nullptr;
  size_t size_ = 0, end_in_data_ = 0;
  std::vector<uint32_t> markers_;
};

}  // namespace feedline
