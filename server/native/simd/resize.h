// PixelLoops::across and PixelLoops::down, in the operations of avx2.h.
#pragma once

#include "../pixel_loops.h"

namespace feedline {
namespace {

FEEDLINE_INLINE int32_t pair_at(const int16_t* weights) {
  int32_t pair;
  std::memcpy(&pair, weights, sizeof pair);
  return pair;
}

FEEDLINE_INLINE Vector sums_to_bytes(const Vector (&sums)[4]) {
  return narrow16(narrow32(shift_down32<kWeightBits>(sums[0]), shift_down32<kWeightBits>(sums[1])),
                  narrow32(shift_down32<kWeightBits>(sums[2]), shift_down32<kWeightBits>(sums[3])));
}

// The resize across has a row in each lane.
struct LaneRows {
  const uint8_t* in[kLanes];
  uint8_t* out[kLanes];
};

// Adds to the sums of one output pixel the taps that one load holds.
template <int kPairs>
FEEDLINE_INLINE Vector add_taps(Vector sums, const LaneRows& rows, ptrdiff_t at, const int16_t* weights) {
  // Each puts the same channel of two neighbouring pixels side by side, as 16-bit numbers. There is no sixth pixel.
  static constexpr int8_t kPlaces[][16] = {{0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1},
                                           {6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1},
                                           {12, -1, -1, -1, 13, -1, -1, -1, 14, -1, -1, -1, -1, -1, -1, -1}};
  const Vector pixels = load_lanes(rows.in, at);
  for (int i = 0; i < kPairs; ++i) {
    sums = add_weighed16(sums, pick8(pixels, repeat_lane(kPlaces[i])), pair_at(weights + 2 * i));
  }
  return sums;
}

// Four pixels, in the first 12 bytes of each lane. A `kCount` above zero is at least taps.count.
template <int kCount>
FEEDLINE_INLINE Vector four_pixels(const LaneRows& rows, const int* first, const int16_t* weights, ptrdiff_t stride) {
  static constexpr int8_t kWithoutGaps[] = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1};
  Vector sums[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const ptrdiff_t at = ptrdiff_t{first[i]} * kChannels;
    sums[i] = repeat32(kWeightOne / 2);
    if constexpr (kCount > 0) {
      sums[i] = add_taps<divide_up(kCount, 2)>(sums[i], rows, at, weights + i * stride);
    } else {
      for (ptrdiff_t tap = 0; tap < stride; tap += kTapGroup) {
        sums[i] = add_taps<kTapGroup / 2>(sums[i], rows, at + tap * kChannels, weights + i * stride + tap);
      }
    }
  }
  return pick8(sums_to_bytes(sums), repeat_lane(kWithoutGaps));
}

template <int kCount>
void rows_across(const LaneRows& given, const Taps& taps) {
  const LaneRows rows = given;  // The compiler cannot tell that no pixel is written over the original.
  const ptrdiff_t stride = kCount ? divide_up(kCount, kTapGroup) * kTapGroup : taps.stride, width = taps.outputs();
  const int* first = taps.first.data();
  const int16_t* weights = taps.weights.data();
  ptrdiff_t x = 0;
  for (; x + 6 <= width; x += 4) {  // The next step writes over the four bytes too many.
    store_lanes(rows.out, x * kChannels, four_pixels<kCount>(rows, first + x, weights + x * stride, stride));
  }
  for (; x < width; x += 4) {
    x = std::min(x, width - 4);
    uint8_t pixels[kLanes][16];
    store(pixels, four_pixels<kCount>(rows, first + x, weights + x * stride, stride));
    for (int i = 0; i < kLanes; ++i) std::memcpy(rows.out[i] + x * kChannels, pixels[i], 4 * kChannels);
  }
}

// A window's rows are too short for the processor to learn to fetch them early.
constexpr int kPrefetchRows = 4;

void across(Picture in, const Taps& taps, Canvas out) {
  // A load may reach this far beyond its row, under weights of zero. So the last row is read from a longer copy.
  constexpr ptrdiff_t kOverreach = 16 - kChannels;
  if (out.width < 4 || in.stride < kOverreach) return across_portably(in, taps, out);
  std::vector<uint8_t> last_row(in.row_bytes() + kOverreach);
  std::memcpy(last_row.data(), in.row(in.height - 1), in.row_bytes());

  const auto loop = taps.count <= 2   ? rows_across<2>
                    : taps.count <= 4 ? rows_across<4>
                    : taps.count == 5 ? rows_across<5>
                                      : rows_across<0>;
  for (int top = 0; top < in.height; top += kLanes) {
    LaneRows rows;
    for (int i = 0; i < kLanes; ++i) {
      const int y = std::min(top + i, in.height - 1);
      rows.in[i] = y + 1 < in.height ? in.row(y) : last_row.data();
      rows.out[i] = out.row(y);
      if (y + kPrefetchRows >= in.height) continue;
      for (ptrdiff_t x = 0; x < in.row_bytes(); x += 64) __builtin_prefetch(in.row(y + kPrefetchRows) + x);
    }
    loop(rows, taps);
  }
}

constexpr ptrdiff_t kVectorBytes = sizeof(Vector);

// One row of the output from `count` rows. A `kCount` above zero is that count, known to the compiler.
template <int kCount>
void row_down(const uint8_t* top, ptrdiff_t stride, const int16_t* __restrict weights, int count,
              uint8_t* __restrict out, ptrdiff_t size) {
  if (kCount) count = kCount;
  const Vector zero = repeat32(0), half = repeat32(kWeightOne / 2);
  for (ptrdiff_t next = 0; next < size; next += kVectorBytes) {
    const ptrdiff_t x = std::min(next, size - kVectorBytes);
    Vector sums[4] = {half, half, half, half};
    for (int tap = 0; tap < count; tap += 2) {
      // An odd last row is paired with itself, under a weight of zero.
      const uint8_t* upper = top + tap * stride + x;
      const Vector a = load(upper), b = load(tap + 1 < count ? upper + stride : upper);
      const Vector left = zip8<0>(a, b), right = zip8<1>(a, b);
      const int32_t pair = pair_at(weights + tap);
      sums[0] = add_weighed16(sums[0], zip8<0>(left, zero), pair);
      sums[1] = add_weighed16(sums[1], zip8<1>(left, zero), pair);
      sums[2] = add_weighed16(sums[2], zip8<0>(right, zero), pair);
      sums[3] = add_weighed16(sums[3], zip8<1>(right, zero), pair);
    }
    store(out + x, sums_to_bytes(sums));
  }
}

void down(Picture in, const Taps& taps, Canvas out) {
  if (out.row_bytes() < kVectorBytes) return down_portably(in, taps, out);
  constexpr decltype(&row_down<0>) kByCount[] = {row_down<0>, row_down<1>, row_down<2>, row_down<3>, row_down<4>};
  for (int y = 0; y < out.height; ++y) {
    const int16_t* weights = taps.weights_of(y);
    int count = taps.count;
    while (count > 1 && weights[count - 1] == 0) --count;
    kByCount[count <= 4 ? count : 0](in.row(taps.first[y]), in.stride, weights, count, out.row(y), out.row_bytes());
  }
}

}  // namespace
}  // namespace feedline
