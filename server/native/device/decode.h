// From the stream to the planes' samples, with a thread for each run of MCUs.
#pragma once

#include "idct.h"

namespace feedline::gpu {

class BitReader {
 public:
  BitReader(Array<uint32_t> stream, uint32_t position) : stream_(stream), next_(static_cast<int>(position / 32)) {
    if (refill()) skip(position % 32);
  }

  // Puts at least 32 bits ahead. False at the stream's end, which a sound run never comes to.
  bool refill() {
    if (count_ >= 32) return true;
    if (next_ >= stream_.size) return false;
    const uint32_t word = stream_[next_++];  // A GPU and its host are little-endian, and the stream is not.
    const uint32_t swapped = word << 24 | (word & 0xFF00) << 8 | (word >> 8 & 0xFF00) | word >> 24;
    ahead_ |= uint64_t{swapped} << (32 - count_);
    count_ += 32;
    return true;
  }

  uint64_t ahead() const { return ahead_; }

  void skip(int bits) {
    ahead_ <<= bits;
    count_ -= bits;
  }

 private:
  Array<uint32_t> stream_;
  int next_, count_ = 0;
  uint64_t ahead_ = 0;
};

// Puts a `wanted` block's dequantized coefficients among zeros, and only gets past another. False if it is unreadable,
// or has a coefficient beyond any picture's.
inline bool read_block(BitReader& reader, const Plane& plane, bool wanted, uint16_t& dc, int16_t (&block)[64]) {
  const Codebook *code = &plane.codes[0], *const ac_code = &plane.codes[1];
  for (int covered = 0; covered < 64; code = ac_code) {
    if (!reader.refill()) return false;
    const Symbol symbol = code->find(reader.ahead());
    const int arrival = covered + symbol.advance;
    if (symbol.bits == 0 || overruns(arrival)) return false;
    int16_t value = symbol.value(reader.ahead());
    reader.skip(symbol.bits);
    if (covered == 0) value = static_cast<int16_t>(dc = static_cast<uint16_t>(dc + value));
    covered = covered_at(arrival);
    if (value == 0 || !wanted) continue;  // It is zero for each symbol that only stands for zeros.

    const int place = kZigzag.places[covered - 1], coefficient = value * plane.quantizers[place];
    if (!fits<kCoefficientBits>(coefficient)) return false;
    block[place] = static_cast<int16_t>(coefficient);
  }
  return true;
}

inline bool decode_run(const Photo& photo, const Run& run) {
  BitReader reader(photo.stream, run.start.position);
  Mark mark = run.start;
  const int row = run.row - photo.window.rows.start, first = run.columns.start - photo.window.columns.start;
  for (int column = first; column < first + run.columns.size; ++column) {
    for (int component = 0; component < photo.planes.size; ++component) {
      const Plane& plane = photo.planes[component];
      const PlaneShape& shape = plane.shape;
      for (int y = row * shape.blocks_down; y < (row + 1) * shape.blocks_down; ++y) {
        for (int x = column * shape.blocks_across; x < (column + 1) * shape.blocks_across; ++x) {
          alignas(16) int16_t block[64] = {};
          const bool wanted = x >= 0;  // A run may start left of the window.
          if (!read_block(reader, plane, wanted, mark.dc[component], block)) return false;
          if (wanted && !inverse_dct(block, plane, (y * shape.columns + x) * shape.side)) return false;
        }
      }
    }
  }
  return true;
}

struct Decode {
  static int items(const Photo& photo, int) { return photo.runs.size; }

  static void work(const Photo& photo, int, int item) {
    if (!decode_run(photo, photo.runs[item])) *photo.declined = 1;
  }
};

}  // namespace feedline::gpu
