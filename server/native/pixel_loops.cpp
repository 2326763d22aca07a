#include "pixel_loops.h"

namespace feedline {
namespace {

constexpr int32_t kHalf = kWeightOne / 2;

// The bicubic filter overshoots at sharp edges.
uint8_t rounded(int32_t sum) { return to_byte(sum >> kWeightBits); }

}  // namespace

void across_portably(Picture in, const Taps& taps, Canvas out) {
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
void down_portably(Picture in, const Taps& taps, Canvas out) {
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

// Roundings alternate, so that they add no bias.
void upsample_portably(Stretch stretch, SampleRows rows, uint8_t* __restrict out) {
  const uint8_t *const near = rows.near, *const far = rows.far;
  const ptrdiff_t count = rows.count;
  const auto blend = [=](ptrdiff_t x) { return static_cast<uint16_t>(3 * near[x] + far[x]); };
  if (!stretch.smooth) {
    for (int copy = 0; copy < stretch.across; ++copy) {
      for (ptrdiff_t x = 0; x < count; ++x) out[x * stretch.across + copy] = near[x];
    }
  } else if (stretch.across == 1) {
    for (ptrdiff_t x = 0; x < count; ++x) out[x] = static_cast<uint8_t>((blend(x) + 1 + rows.lower) >> 2);
  } else {
    const auto mix = [](uint16_t own, uint16_t neighbour, uint16_t half) {
      return static_cast<uint8_t>(static_cast<uint16_t>(3 * own + neighbour + half) >> 4);
    };
    const uint16_t left_half = stretch.left_half(), right_half = stretch.right_half();
    for (ptrdiff_t x = 0, padded = (count + 15) & -16; x < padded; ++x) {
      out[2 * x + 1] = mix(blend(x), blend(x + 1), right_half);
      out[2 * x + 2] = mix(blend(x + 1), blend(x), left_half);
    }
    out[0] = mix(blend(0), blend(0), left_half);
    out[2 * count - 1] = mix(blend(count - 1), blend(count - 1), right_half);
  }
}

const PixelLoops kPortableLoops{"portable", across_portably, down_portably, upsample_portably, nullptr, nullptr};

const PixelLoops& loops_for([[maybe_unused]] Instructions instructions) {
#if defined(__x86_64__)
  if (instructions == Instructions::kAvx512) return kAvx512Loops;
  if (instructions == Instructions::kAvx2) return kAvx2Loops;
#elif defined(FEEDLINE_HAS_NEON)
  if (instructions == Instructions::kNeon) return kNeonLoops;
#endif
  return kPortableLoops;
}

}  // namespace feedline
