// The vector operations that the loops in this folder are written in, for AVX2. avx512.h and neon.h define the same
// names, and this file describes them. Whoever includes one of them has included the intrinsics, and set the target.
//
// A vector is a row of lanes of 16 bytes. Unless it says otherwise, an operation works in each lane by itself. The
// number in a name is the width of the items that it takes, in bits.
#pragma once

#include "../pixel_loops.h"

namespace feedline {
namespace {

using Vector = __m256i;
constexpr int kLanes = 2;

FEEDLINE_INLINE Vector load(const void* from) { return _mm256_loadu_si256(static_cast<const Vector*>(from)); }
FEEDLINE_INLINE void store(void* to, Vector a) { _mm256_storeu_si256(static_cast<Vector*>(to), a); }
FEEDLINE_INLINE Vector repeat32(int32_t item) { return _mm256_set1_epi32(item); }
FEEDLINE_INLINE Vector repeat_lane(const void* from) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

// Each lane has an address of its own, to which `at` is added.
FEEDLINE_INLINE Vector load_lanes(const uint8_t* const* from, ptrdiff_t at) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(from[1] + at),
                             reinterpret_cast<const __m128i*>(from[0] + at));
}
FEEDLINE_INLINE void store_lanes(uint8_t* const* to, ptrdiff_t at, Vector a) {
  _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(to[1] + at), reinterpret_cast<__m128i*>(to[0] + at), a);
}
// The second 8 bytes of each lane go `stride` beyond the first.
FEEDLINE_INLINE void store_half_lanes(uint8_t* const* to, ptrdiff_t at, ptrdiff_t stride, Vector a) {
  const __m128i lanes[] = {_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1)};
  for (int i = 0; i < kLanes; ++i) {
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to[i] + at), lanes[i]);
    _mm_storeh_pi(reinterpret_cast<__m64*>(to[i] + at + stride), _mm_castsi128_ps(lanes[i]));
  }
}
// Each pair of lanes has an address of its own.
FEEDLINE_INLINE Vector load_lane_pairs(const int16_t* const* from, ptrdiff_t at) { return load(from[0] + at); }

FEEDLINE_INLINE Vector either(Vector a, Vector b) { return _mm256_or_si256(a, b); }
FEEDLINE_INLINE bool any_negative16(Vector a) { return _mm256_movemask_epi8(a) & 0xAAAAAAAA; }
FEEDLINE_INLINE Vector add16(Vector a, Vector b) { return _mm256_add_epi16(a, b); }
FEEDLINE_INLINE Vector add32(Vector a, Vector b) { return _mm256_add_epi32(a, b); }
FEEDLINE_INLINE Vector subtract32(Vector a, Vector b) { return _mm256_sub_epi32(a, b); }
FEEDLINE_INLINE Vector multiply16(Vector a, Vector b) { return _mm256_mullo_epi16(a, b); }
template <int kBits>
FEEDLINE_INLINE Vector shift_down32(Vector a) {
  return _mm256_srai_epi32(a, kBits);
}

// Each pair of items becomes one of twice the width: the sum of both, each times its weight. `weights` is one pair.
FEEDLINE_INLINE Vector weigh16(Vector pairs, int32_t weights) { return _mm256_madd_epi16(pairs, repeat32(weights)); }
FEEDLINE_INLINE Vector add_weighed16(Vector sums, Vector pairs, int32_t weights) {
  return add32(sums, weigh16(pairs, weights));
}

// The items of `a` and then of `b`, held to the range of half their width: signed 16 bits, or unsigned bytes.
FEEDLINE_INLINE Vector narrow32(Vector a, Vector b) { return _mm256_packs_epi32(a, b); }
FEEDLINE_INLINE Vector narrow16(Vector a, Vector b) { return _mm256_packus_epi16(a, b); }

// The bytes at these places. The place -1 gives zero.
FEEDLINE_INLINE Vector pick8(Vector a, Vector places) { return _mm256_shuffle_epi8(a, places); }

// Items of `a` and of `b` in turns, from their first or their second halves.
template <int kHalf>
FEEDLINE_INLINE Vector zip8(Vector a, Vector b) {
  return kHalf ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
}
template <int kHalf>
FEEDLINE_INLINE Vector zip32(Vector a, Vector b) {
  return kHalf ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
}
// The even or the odd items of `a` and then of `b`.
template <int kOdd>
FEEDLINE_INLINE Vector unzip32(Vector a, Vector b) {
  return _mm256_castps_si256(_mm256_shuffle_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), kOdd ? 0xDD : 0x88));
}
// In each pair of lanes: the first or the second lane of `a`, and then that of `b`.
template <int kSecond>
FEEDLINE_INLINE Vector zip_lanes(Vector a, Vector b) {
  return _mm256_permute2x128_si256(a, b, kSecond ? 0x31 : 0x20);
}

// Only colour.h needs the rest.

// As weigh16, of unsigned bytes with signed bytes for weights.
FEEDLINE_INLINE Vector weigh8(Vector pairs, int16_t weights) {
  return _mm256_maddubs_epi16(pairs, _mm256_set1_epi16(weights));
}
// Times `factor` / 2^15, rounded.
FEEDLINE_INLINE Vector scale16(Vector a, int16_t factor) { return _mm256_mulhrs_epi16(a, _mm256_set1_epi16(factor)); }
template <int kBits>
FEEDLINE_INLINE Vector shift_down16(Vector a) {
  return _mm256_srai_epi16(a, kBits);
}
template <int kHalf>
FEEDLINE_INLINE Vector zip16(Vector a, Vector b) {
  return kHalf ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
}

}  // namespace
}  // namespace feedline
