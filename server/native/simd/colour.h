// PixelLoops::upsample and PixelLoops::to_rgb, in the operations of avx2.h.
#pragma once

#include "../pixel_loops.h"

namespace feedline {
namespace {

constexpr int kSamplesAtOnce = sizeof(Vector);
static_assert(kSamplesAtOnce <= kSpareSamples);

// The two pixels that lie between the centres of each pair of samples from `x` on.
FEEDLINE_INLINE Vector between_pairs(const SampleRows& rows, ptrdiff_t x, Vector right_half, Vector left_half) {
  const Vector near = load(rows.near + x), far = load(rows.far + x);
  const Vector first = add16(add16(weigh8(near, pair8(9, 3)), weigh8(far, pair8(3, 1))), right_half);
  const Vector second = add16(add16(weigh8(near, pair8(3, 9)), weigh8(far, pair8(1, 3))), left_half);
  static constexpr int8_t kInTurns[] = {0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
  return pick8(narrow16(shift_down16<4>(first), shift_down16<4>(second)), repeat_lane(kInTurns));
}

void upsample(Stretch stretch, SampleRows rows, uint8_t* out) {
  if (!stretch.smooth || stretch.across != 2) return upsample_portably(stretch, rows, out);
  const int left = stretch.left_half(), right = stretch.right_half(), last = rows.count - 1;
  const Vector left_half = repeat32(pair16(left, left)), right_half = repeat32(pair16(right, right));
  uint8_t* lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = out + 1 + 32 * i;
  for (ptrdiff_t x = 0; x < last; x += kSamplesAtOnce) {
    const Vector even = between_pairs(rows, x, right_half, left_half);
    const Vector odd = between_pairs(rows, x + 1, right_half, left_half);
    store_lanes(lanes, 2 * x, zip16<0>(even, odd));
    store_lanes(lanes, 2 * x + 16, zip16<1>(even, odd));
  }
  out[0] = static_cast<uint8_t>((12 * rows.near[0] + 4 * rows.far[0] + left) >> 4);
  out[2 * last + 1] = static_cast<uint8_t>((12 * rows.near[last] + 4 * rows.far[last] + right) >> 4);
}

struct Colours16 {
  Vector red, green, blue;
};

// Of one half of each lane's pixels. For every byte, these factors round as libjpeg's wider ones do.
template <int kHalf>
FEEDLINE_INLINE Colours16 convert_half(Vector luma, Vector cb, Vector cr) {
  const Vector zero = repeat32(0), centre = repeat32(pair16(-128, -128)), half = repeat32(1 << 14);
  luma = zip8<kHalf>(luma, zero);
  cb = add16(zip8<kHalf>(cb, zero), centre);
  cr = add16(zip8<kHalf>(cr, zero), centre);
  constexpr int32_t kToGreen = pair16(-11277, -23401);
  const Vector green = narrow32(shift_down32<15>(add_weighed16(half, zip16<0>(cb, cr), kToGreen)),
                                shift_down32<15>(add_weighed16(half, zip16<1>(cb, cr), kToGreen)));
  return {add16(add16(luma, cr), scale16(cr, 13173)), add16(luma, green), add16(add16(luma, cb), scale16(cb, 25297))};
}

// Sixteen pixels are three lanes of output. They are picked from three lanes: the red and green of the first eight
// pixels, those of the second eight, and all the blue.
struct RgbPlaces {
  int8_t of[3][3][16];  // By the lane of output, and by the lane that is picked from.
};
constexpr RgbPlaces rgb_places() {
  RgbPlaces places{};
  for (int byte = 0; byte < 48; ++byte) {
    const int pixel = byte / 3, channel = byte % 3;
    const int source = channel == 2 ? 2 : pixel / 8, place = channel == 2 ? pixel : pixel % 8 + 8 * channel;
    for (int i = 0; i < 3; ++i) places.of[byte / 16][i][byte % 16] = static_cast<int8_t>(i == source ? place : -1);
  }
  return places;
}

template <int kOutput, int kSource>
FEEDLINE_INLINE Vector share_of(const Vector (&sources)[3]) {
  static constexpr RgbPlaces kPlaces = rgb_places();
  return pick8(sources[kSource], repeat_lane(kPlaces.of[kOutput][kSource]));
}

void to_rgb(const uint8_t* luma, const uint8_t* cb, const uint8_t* cr, int count, uint8_t* out) {
  uint8_t* lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = out + 48 * i;
  for (ptrdiff_t x = 0; x < count; x += kSamplesAtOnce) {
    const Vector in[] = {load(luma + x), load(cb + x), load(cr + x)};
    const Colours16 a = convert_half<0>(in[0], in[1], in[2]), b = convert_half<1>(in[0], in[1], in[2]);
    const Vector bytes[] = {narrow16(a.red, a.green), narrow16(b.red, b.green), narrow16(a.blue, b.blue)};
    store_lanes(lanes, 3 * x, either(share_of<0, 0>(bytes), share_of<0, 2>(bytes)));
    store_lanes(lanes, 3 * x + 16, either(either(share_of<1, 0>(bytes), share_of<1, 1>(bytes)), share_of<1, 2>(bytes)));
    store_lanes(lanes, 3 * x + 32, either(share_of<2, 1>(bytes), share_of<2, 2>(bytes)));
  }
}

}  // namespace
}  // namespace feedline
