#include <algorithm>

#include "resample.h"

namespace feedline {
namespace {

constexpr int32_t kHalf = kWeightOne / 2;

// The bicubic filter overshoots at sharp edges.
uint8_t rounded(int32_t sum) { return to_byte(sum >> kWeightBits); }

void across(Picture in, const Taps& taps, Canvas out) {
  const int count = taps.count;
  for (int y = 0; y < out.height; ++y) {
    uint8_t* target = out.row(y);
    for (int x = 0; x < out.width; ++x, target += kChannels) {
      const uint8_t* pixel = in.row(y) + ptrdiff_t{taps.first[x]} * kChannels;
      const int16_t* weights = taps.weights_of(x);
      int32_t red = kHalf, green = kHalf, blue = kHalf;
      for (int tap = 0; tap < count; ++tap, pixel += kChannels) {
        red += pixel[0] * weights[tap];
        green += pixel[1] * weights[tap];
        blue += pixel[2] * weights[tap];
      }
      target[0] = rounded(red);
      target[1] = rounded(green);
      target[2] = rounded(blue);
    }
  }
}

// Works in blocks, a tap at a time, which compilers turn into vector code for any processor.
void down(Picture in, const Taps& taps, Canvas out) {
  constexpr ptrdiff_t kBlock = 256;
  int32_t sums[kBlock];
  for (int y = 0; y < out.height; ++y) {
    for (ptrdiff_t x = 0; x < out.row_bytes(); x += kBlock) {
      const ptrdiff_t size = std::min(kBlock, out.row_bytes() - x);
      std::fill_n(sums, size, kHalf);
      for (int tap = 0; tap < taps.count; ++tap) {
        const uint8_t* source = in.row(taps.first[y] + tap) + x;
        const int16_t weight = taps.weights_of(y)[tap];
        for (ptrdiff_t i = 0; i < size; ++i) sums[i] += source[i] * weight;
      }
      uint8_t* target = out.row(y) + x;
      for (ptrdiff_t i = 0; i < size; ++i) target[i] = rounded(sums[i]);
    }
  }
}

}  // namespace

const Resampler& portable_resampler() {
  static constexpr Resampler kPortable{"portable", across, down};
  return kPortable;
}

}  // namespace feedline
