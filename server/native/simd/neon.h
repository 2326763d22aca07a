// The operations of avx2.h that the resize and the inverse DCT need, for 64-bit ARM. A vector is two registers.
#pragma once

#include "../pixel_loops.h"

namespace feedline {
namespace {

struct Vector {
  uint8x16_t first, second;
};
constexpr int kLanes = 2;

FEEDLINE_INLINE int16x8_t as16(uint8x16_t lane) { return vreinterpretq_s16_u8(lane); }
FEEDLINE_INLINE int32x4_t as32(uint8x16_t lane) { return vreinterpretq_s32_u8(lane); }
FEEDLINE_INLINE Vector join(int16x8_t a, int16x8_t b) { return {vreinterpretq_u8_s16(a), vreinterpretq_u8_s16(b)}; }
FEEDLINE_INLINE Vector join(int32x4_t a, int32x4_t b) { return {vreinterpretq_u8_s32(a), vreinterpretq_u8_s32(b)}; }

FEEDLINE_INLINE Vector load(const void* from) {
  return {vld1q_u8(static_cast<const uint8_t*>(from)), vld1q_u8(static_cast<const uint8_t*>(from) + 16)};
}
FEEDLINE_INLINE void store(void* to, Vector a) {
  vst1q_u8(static_cast<uint8_t*>(to), a.first);
  vst1q_u8(static_cast<uint8_t*>(to) + 16, a.second);
}
FEEDLINE_INLINE Vector repeat32(int32_t item) { return join(vdupq_n_s32(item), vdupq_n_s32(item)); }
FEEDLINE_INLINE Vector repeat_lane(const void* from) {
  const uint8x16_t lane = vld1q_u8(static_cast<const uint8_t*>(from));
  return {lane, lane};
}

FEEDLINE_INLINE Vector load_lanes(const uint8_t* const* from, ptrdiff_t at) {
  return {vld1q_u8(from[0] + at), vld1q_u8(from[1] + at)};
}
FEEDLINE_INLINE void store_lanes(uint8_t* const* to, ptrdiff_t at, Vector a) {
  vst1q_u8(to[0] + at, a.first);
  vst1q_u8(to[1] + at, a.second);
}
FEEDLINE_INLINE void store_half_lanes(uint8_t* const* to, ptrdiff_t at, ptrdiff_t stride, Vector a) {
  vst1_u8(to[0] + at, vget_low_u8(a.first));
  vst1_u8(to[0] + at + stride, vget_high_u8(a.first));
  vst1_u8(to[1] + at, vget_low_u8(a.second));
  vst1_u8(to[1] + at + stride, vget_high_u8(a.second));
}
FEEDLINE_INLINE Vector load_lane_pairs(const int16_t* const* from, ptrdiff_t at) { return load(from[0] + at); }

FEEDLINE_INLINE Vector either(Vector a, Vector b) { return {vorrq_u8(a.first, b.first), vorrq_u8(a.second, b.second)}; }
FEEDLINE_INLINE bool any_negative16(Vector a) { return vminvq_s16(as16(vorrq_u8(a.first, a.second))) < 0; }
FEEDLINE_INLINE Vector add16(Vector a, Vector b) {
  return join(vaddq_s16(as16(a.first), as16(b.first)), vaddq_s16(as16(a.second), as16(b.second)));
}
FEEDLINE_INLINE Vector add32(Vector a, Vector b) {
  return join(vaddq_s32(as32(a.first), as32(b.first)), vaddq_s32(as32(a.second), as32(b.second)));
}
FEEDLINE_INLINE Vector subtract32(Vector a, Vector b) {
  return join(vsubq_s32(as32(a.first), as32(b.first)), vsubq_s32(as32(a.second), as32(b.second)));
}
FEEDLINE_INLINE Vector multiply16(Vector a, Vector b) {
  return join(vmulq_s16(as16(a.first), as16(b.first)), vmulq_s16(as16(a.second), as16(b.second)));
}
template <int kBits>
FEEDLINE_INLINE Vector shift_down32(Vector a) {
  return join(vshrq_n_s32(as32(a.first), kBits), vshrq_n_s32(as32(a.second), kBits));
}

// NEON multiplies whole registers by one weight, so the pairs are taken apart: once, however often they are weighed.
FEEDLINE_INLINE Vector add_weighed16(Vector sums, Vector pairs, int32_t weights) {
  const int16x8_t even = vuzp1q_s16(as16(pairs.first), as16(pairs.second));
  const int16x8_t odd = vuzp2q_s16(as16(pairs.first), as16(pairs.second));
  const int16x4_t both = vreinterpret_s16_s32(vdup_n_s32(weights));
  return join(vmlal_lane_s16(vmlal_lane_s16(as32(sums.first), vget_low_s16(even), both, 0), vget_low_s16(odd), both, 1),
              vmlal_high_lane_s16(vmlal_high_lane_s16(as32(sums.second), even, both, 0), odd, both, 1));
}
FEEDLINE_INLINE Vector weigh16(Vector pairs, int32_t weights) { return add_weighed16(repeat32(0), pairs, weights); }

FEEDLINE_INLINE Vector narrow32(Vector a, Vector b) {
  return join(vqmovn_high_s32(vqmovn_s32(as32(a.first)), as32(b.first)),
              vqmovn_high_s32(vqmovn_s32(as32(a.second)), as32(b.second)));
}
FEEDLINE_INLINE Vector narrow16(Vector a, Vector b) {
  return {vqmovun_high_s16(vqmovun_s16(as16(a.first)), as16(b.first)),
          vqmovun_high_s16(vqmovun_s16(as16(a.second)), as16(b.second))};
}
FEEDLINE_INLINE Vector pick8(Vector a, Vector places) {
  return {vqtbl1q_u8(a.first, places.first), vqtbl1q_u8(a.second, places.second)};
}

template <int kHalf>
FEEDLINE_INLINE Vector zip8(Vector a, Vector b) {
  if (kHalf) return {vzip2q_u8(a.first, b.first), vzip2q_u8(a.second, b.second)};
  return {vzip1q_u8(a.first, b.first), vzip1q_u8(a.second, b.second)};
}
template <int kHalf>
FEEDLINE_INLINE Vector zip32(Vector a, Vector b) {
  if (kHalf) return join(vzip2q_s32(as32(a.first), as32(b.first)), vzip2q_s32(as32(a.second), as32(b.second)));
  return join(vzip1q_s32(as32(a.first), as32(b.first)), vzip1q_s32(as32(a.second), as32(b.second)));
}
template <int kOdd>
FEEDLINE_INLINE Vector unzip32(Vector a, Vector b) {
  if (kOdd) return join(vuzp2q_s32(as32(a.first), as32(b.first)), vuzp2q_s32(as32(a.second), as32(b.second)));
  return join(vuzp1q_s32(as32(a.first), as32(b.first)), vuzp1q_s32(as32(a.second), as32(b.second)));
}
template <int kSecond>
FEEDLINE_INLINE Vector zip_lanes(Vector a, Vector b) {
  return kSecond ? Vector{a.second, b.second} : Vector{a.first, b.first};
}

}  // namespace
}  // namespace feedline
