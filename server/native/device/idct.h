// libjpeg's accurate inverse DCT and its scaled forms, to the same bytes.
#pragma once

#include "photo.h"

namespace feedline::gpu {

// Whether a number needs no more than so many bits, with its sign.
template <int kBits>
constexpr bool fits(int number) {
  return static_cast<unsigned>(number + (1 << (kBits - 1))) < 1u << kBits;
}

// No picture comes near these. Beyond them libjpeg's arithmetic overflows, in a way of its own on each processor.
constexpr int kCoefficientBits = 15, kSampleBits = 10;

// One dimension, from 8 coefficients to kSide samples, times 2^13 * 8 / kSide. libjpeg's butterflies never round, so
// they can be multiplied out to these weights.
template <int kSide>
inline void transform(const int (&in)[8], int (&out)[kSide]) {
  const auto odd = [&](int a, int b, int c, int d) { return a * in[1] + b * in[3] + c * in[5] + d * in[7]; };
  const auto put = [&](int place, int even, int odd) {
    out[place] = even + odd;
    out[kSide - 1 - place] = even - odd;
  };
  if constexpr (kSide == 8) {
    const int sum = 8192 * (in[0] + in[4]), outer = 10703 * in[2] + 4433 * in[6];
    const int difference = 8192 * (in[0] - in[4]), inner = 4433 * in[2] - 10704 * in[6];
    put(0, sum + outer, odd(11363, 9633, 6437, 2260));
    put(1, difference + inner, odd(9633, -2259, -11362, -6436));
    put(2, difference - inner, odd(6437, -11362, 2261, 9633));
    put(3, sum - outer, odd(2260, -6436, 9633, -11363));
  } else if constexpr (kSide == 4) {
    const int outer = 15137 * in[2] - 6270 * in[6];
    put(0, 16384 * in[0] + outer, odd(20995, 7373, -4926, -4176));
    put(1, 16384 * in[0] - outer, odd(8697, -17799, 11893, -1730));
  } else if constexpr (kSide == 2) {
    put(0, 32768 * in[0], odd(29692, -10426, 6967, -5906));
  } else {
    out[0] = 65536 * in[0];
  }
}

// From a block's dequantized coefficients to its samples, the first of which is `plane.samples[at]`. False if they are
// beyond the limits above.
template <int kSide>
inline bool inverse_dct(const int16_t (&block)[64], const Plane& plane, int at) {
  constexpr int kScaleBits = kSide == 8 ? 0 : kSide == 4 ? 1 : kSide == 2 ? 2 : 3;
  const auto descale = [](int number, int bits) { return (number + (1 << (bits - 1))) >> bits; };

  bool ordinary = true;
  int halfway[kSide][8];
  FEEDLINE_UNROLL
  for (int x = 0; x < 8; ++x) {
    int in[8], out[kSide];
    for (int y = 0; y < 8; ++y) in[y] = block[y * 8 + x];
    transform(in, out);
    for (int y = 0; y < kSide; ++y) {
      halfway[y][x] = descale(out[y], 11 + kScaleBits);
      ordinary &= fits<kCoefficientBits>(halfway[y][x]);
    }
  }
  if (!ordinary) return false;

  struct alignas(kSide) Row {  // So that it is stored at once.
    uint8_t samples[kSide];
  };
  FEEDLINE_UNROLL
  for (int y = 0; y < kSide; ++y) {
    int out[kSide];
    transform(halfway[y], out);
    Row row;
    for (int x = 0; x < kSide; ++x) {
      const int sample = descale(out[x], 18 + kScaleBits);
      ordinary &= fits<kSampleBits>(sample);
      row.samples[x] = to_byte(sample + 128);
    }
    *reinterpret_cast<Row*>(plane.samples.part(at + y * plane.shape.columns, kSide).data) = row;
  }
  return ordinary;
}

inline bool inverse_dct(const int16_t (&block)[64], const Plane& plane, int at) {
  switch (plane.shape.side) {
    case 8:
      return inverse_dct<8>(block, plane, at);
    case 4:
      return inverse_dct<4>(block, plane, at);
    case 2:
      return inverse_dct<2>(block, plane, at);
    default:
      return inverse_dct<1>(block, plane, at);
  }
}

}  // namespace feedline::gpu
