#include "upsample.h"

#include <cstddef>
#include <cstring>

namespace feedline {
namespace {

// Plain loops, which compilers turn into vector code. Roundings alternate, so that they add no bias.
FEEDLINE_INLINE void stretch_row(Stretch stretch, const uint8_t* near, const uint8_t* far, bool lower, ptrdiff_t count,
                                 uint16_t* __restrict sums, uint8_t* __restrict out) {
  if (!stretch.smooth) {
    for (int copy = 0; copy < stretch.across; ++copy) {
      for (ptrdiff_t x = 0; x < count; ++x) out[x * stretch.across + copy] = near[x];
    }
    return;
  }
  const ptrdiff_t padded = (count + kSampleGroup - 1) & -kSampleGroup;
  if (stretch.across == 1) {
    for (ptrdiff_t x = 0; x < padded; ++x) out[x] = static_cast<uint8_t>((3 * near[x] + far[x] + 1 + lower) >> 2);
    return;
  }
  for (ptrdiff_t x = 0; x < padded; ++x) sums[x + 1] = static_cast<uint16_t>(3 * near[x] + far[x]);
  sums[0] = sums[1];
  sums[count + 1] = sums[count];
  const uint16_t left_half = stretch.down == 2 ? 8 : 4, right_half = stretch.down == 2 ? 7 : 8;
  for (ptrdiff_t x = 0; x < padded; ++x) {
    const uint16_t left = static_cast<uint16_t>(3 * sums[x + 1] + sums[x] + left_half) >> 4;
    const uint16_t right = static_cast<uint16_t>(3 * sums[x + 1] + sums[x + 2] + right_half) >> 4;
    const uint16_t both = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? left | right << 8 : left << 8 | right;
    std::memcpy(out + 2 * x, &both, sizeof both);
  }
}

FEEDLINE_AVX2 void stretch_row_avx2(Stretch stretch, const uint8_t* near, const uint8_t* far, bool lower, int count,
                                    uint16_t* sums, uint8_t* out) {
  stretch_row(stretch, near, far, lower, count, sums, out);
}

}  // namespace

void upsample_row(Stretch stretch, const uint8_t* near, const uint8_t* far, bool lower, int count, uint16_t* sums,
                  uint8_t* out, Instructions instructions) {
  if (instructions == Instructions::kAvx2) return stretch_row_avx2(stretch, near, far, lower, count, sums, out);
  stretch_row(stretch, near, far, lower, count, sums, out);
}

}  // namespace feedline
