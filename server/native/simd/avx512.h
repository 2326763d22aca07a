// The operations of avx2.h, for AVX-512 with its BW and VNNI parts.
#pragma once

#include "../pixel_loops.h"

namespace feedline {
namespace {

using Vector = __m512i;
constexpr int kLanes = 4;

FEEDLINE_INLINE __m128i load_lane(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

struct Lanes {
  __m128i each[kLanes];
};
FEEDLINE_INLINE Lanes lanes_of(Vector a) {
  return {{_mm512_castsi512_si128(a), _mm512_extracti32x4_epi32(a, 1), _mm512_extracti32x4_epi32(a, 2),
           _mm512_extracti32x4_epi32(a, 3)}};
}

FEEDLINE_INLINE Vector load(const void* from) { return _mm512_loadu_si512(from); }
FEEDLINE_INLINE void store(void* to, Vector a) { _mm512_storeu_si512(to, a); }
FEEDLINE_INLINE Vector repeat32(int32_t item) { return _mm512_set1_epi32(item); }
FEEDLINE_INLINE Vector repeat_lane(const void* from) { return _mm512_broadcast_i32x4(load_lane(from)); }

FEEDLINE_INLINE Vector load_lanes(const uint8_t* const* from, ptrdiff_t at) {
  Vector a = _mm512_castsi128_si512(load_lane(from[0] + at));
  a = _mm512_inserti32x4(a, load_lane(from[1] + at), 1);
  a = _mm512_inserti32x4(a, load_lane(from[2] + at), 2);
  return _mm512_inserti32x4(a, load_lane(from[3] + at), 3);
}
FEEDLINE_INLINE void store_lanes(uint8_t* const* to, ptrdiff_t at, Vector a) {
  const Lanes lanes = lanes_of(a);
  for (int i = 0; i < kLanes; ++i) _mm_storeu_si128(reinterpret_cast<__m128i*>(to[i] + at), lanes.each[i]);
}
FEEDLINE_INLINE void store_half_lanes(uint8_t* const* to, ptrdiff_t at, ptrdiff_t stride, Vector a) {
  const Lanes lanes = lanes_of(a);
  for (int i = 0; i < kLanes; ++i) {
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to[i] + at), lanes.each[i]);
    _mm_storeh_pi(reinterpret_cast<__m64*>(to[i] + at + stride), _mm_castsi128_ps(lanes.each[i]));
  }
}
FEEDLINE_INLINE Vector load_lane_pairs(const int16_t* const* from, ptrdiff_t at) {
  const __m256i first = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from[0] + at));
  const __m256i second = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from[1] + at));
  return _mm512_inserti64x4(_mm512_castsi256_si512(first), second, 1);
}

FEEDLINE_INLINE Vector either(Vector a, Vector b) { return _mm512_or_si512(a, b); }
FEEDLINE_INLINE bool any_negative16(Vector a) { return _mm512_movepi16_mask(a) != 0; }
FEEDLINE_INLINE Vector add16(Vector a, Vector b) { return _mm512_add_epi16(a, b); }
FEEDLINE_INLINE Vector add32(Vector a, Vector b) { return _mm512_add_epi32(a, b); }
FEEDLINE_INLINE Vector subtract32(Vector a, Vector b) { return _mm512_sub_epi32(a, b); }
FEEDLINE_INLINE Vector multiply16(Vector a, Vector b) { return _mm512_mullo_epi16(a, b); }
template <int kBits>
FEEDLINE_INLINE Vector shift_down32(Vector a) {
  return _mm512_srai_epi32(a, kBits);
}

FEEDLINE_INLINE Vector weigh16(Vector pairs, int32_t weights) { return _mm512_madd_epi16(pairs, repeat32(weights)); }
FEEDLINE_INLINE Vector add_weighed16(Vector sums, Vector pairs, int32_t weights) {
  return _mm512_dpwssd_epi32(sums, pairs, repeat32(weights));
}

FEEDLINE_INLINE Vector narrow32(Vector a, Vector b) { return _mm512_packs_epi32(a, b); }
FEEDLINE_INLINE Vector narrow16(Vector a, Vector b) { return _mm512_packus_epi16(a, b); }
FEEDLINE_INLINE Vector pick8(Vector a, Vector places) { return _mm512_shuffle_epi8(a, places); }

template <int kHalf>
FEEDLINE_INLINE Vector zip8(Vector a, Vector b) {
  return kHalf ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b);
}
template <int kHalf>
FEEDLINE_INLINE Vector zip32(Vector a, Vector b) {
  return kHalf ? _mm512_unpackhi_epi32(a, b) : _mm512_unpacklo_epi32(a, b);
}
template <int kOdd>
FEEDLINE_INLINE Vector unzip32(Vector a, Vector b) {
  return _mm512_castps_si512(_mm512_shuffle_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b), kOdd ? 0xDD : 0x88));
}
template <int kSecond>
FEEDLINE_INLINE Vector zip_lanes(Vector a, Vector b) {
  constexpr int k = 2 * kSecond;
  return _mm512_permutex2var_epi64(a, _mm512_set_epi64(k + 13, k + 12, k + 5, k + 4, k + 9, k + 8, k + 1, k), b);
}

FEEDLINE_INLINE Vector weigh8(Vector pairs, int16_t weights) {
  return _mm512_maddubs_epi16(pairs, _mm512_set1_epi16(weights));
}
FEEDLINE_INLINE Vector scale16(Vector a, int16_t factor) { return _mm512_mulhrs_epi16(a, _mm512_set1_epi16(factor)); }
template <int kBits>
FEEDLINE_INLINE Vector shift_down16(Vector a) {
  return _mm512_srai_epi16(a, kBits);
}
template <int kHalf>
FEEDLINE_INLINE Vector zip16(Vector a, Vector b) {
  return kHalf ? _mm512_unpackhi_epi16(a, b) : _mm512_unpacklo_epi16(a, b);
}

}  // namespace
}  // namespace feedline
