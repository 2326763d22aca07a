// Only the functions marked for it use AVX2, so the module loads on any x86-64 processor.
#include "resample.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <algorithm>
#include <cstring>

#define FEEDLINE_AVX2 __attribute__((target("avx2")))

namespace feedline {
namespace {

FEEDLINE_AVX2 inline __m256i repeat_pair(const int16_t* weights) {
  int32_t pair;
  std::memcpy(&pair, weights, sizeof pair);
  return _mm256_set1_epi32(pair);
}

// Four vectors of fixed-point sums as bytes. Each half of the result comes from the same half of the inputs.
FEEDLINE_AVX2 inline __m256i to_bytes(const __m256i (&sums)[4]) {
  return _mm256_packus_epi16(
      _mm256_packs_epi32(_mm256_srai_epi32(sums[0], kWeightBits), _mm256_srai_epi32(sums[1], kWeightBits)),
      _mm256_packs_epi32(_mm256_srai_epi32(sums[2], kWeightBits), _mm256_srai_epi32(sums[3], kWeightBits)));
}

FEEDLINE_AVX2 inline void store_four_pixels(uint8_t* target, __m128i pixels) {
  const int32_t rest = _mm_extract_epi32(pixels, 2);
  std::memcpy(target, &pixels, 8);
  std::memcpy(target + 8, &rest, sizeof rest);
}

// Rows y and y + 1, one in each half of a vector. A `kStride` above zero is taps.stride, known to the compiler.
template <int kStride>
FEEDLINE_AVX2 void two_rows_across(Picture in, const Taps& taps, Canvas out, int y) {
  // Each puts the same channel of two neighbouring pixels side by side, as 16-bit numbers.
  const __m256i front = _mm256_broadcastsi128_si256(  //
      _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const __m256i back = _mm256_broadcastsi128_si256(  //
      _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  const __m256i close_gaps = _mm256_broadcastsi128_si256(  //
      _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
  const ptrdiff_t stride = kStride ? kStride : taps.stride;
  const int* first = taps.first.data();
  const int16_t* weights = taps.weights.data();
  const uint8_t *upper = in.row(y), *lower = in.row(y + 1);

  for (ptrdiff_t next = 0; next < out.width; next += 4) {
    const ptrdiff_t x = std::min<ptrdiff_t>(next, out.width - 4);  // The last step overlaps the one before.
    __m256i sums[4];
    for (int i = 0; i < 4; ++i) {
      sums[i] = _mm256_set1_epi32(kWeightOne / 2);
      for (ptrdiff_t tap = 0; tap < stride; tap += kTapGroup) {
        const ptrdiff_t at = (first[x + i] + tap) * kChannels;
        const int16_t* group = weights + (x + i) * stride + tap;
        const __m256i pixels = _mm256_inserti128_si256(
            _mm256_castsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(upper + at))),
            _mm_loadu_si128(reinterpret_cast<const __m128i*>(lower + at)), 1);
        sums[i] = _mm256_add_epi32(
            sums[i], _mm256_add_epi32(_mm256_madd_epi16(_mm256_shuffle_epi8(pixels, front), repeat_pair(group)),
                                      _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, back), repeat_pair(group + 2))));
      }
    }
    const __m256i pixels = _mm256_shuffle_epi8(to_bytes(sums), close_gaps);
    store_four_pixels(out.row(y) + x * kChannels, _mm256_castsi256_si128(pixels));
    store_four_pixels(out.row(y + 1) + x * kChannels, _mm256_extracti128_si256(pixels, 1));
  }
}

void across(Picture in, const Taps& taps, Canvas out) {
  // A load may reach this far beyond its row, under weights of zero. Rows too near the end go the portable way.
  constexpr ptrdiff_t kOverreach = 16 - kChannels;
  const ptrdiff_t safe_rows = in.height - (kOverreach + in.stride - 1) / in.stride;
  const auto two_rows = taps.stride == 4   ? two_rows_across<4>
                        : taps.stride == 8 ? two_rows_across<8>
                                           : two_rows_across<0>;
  int y = 0;
  for (; out.width >= 4 && y + 2 <= safe_rows; y += 2) two_rows(in, taps, out, y);
  const Span rest{y, in.height - y};
  portable_resampler().across(in.cut({rest, {0, in.width}}), taps, out.cut({rest, {0, out.width}}));
}

FEEDLINE_AVX2 void down(Picture in, const Taps& taps, Canvas out) {
  constexpr ptrdiff_t kStep = sizeof(__m256i);
  const ptrdiff_t size = out.row_bytes();
  if (size < kStep) return portable_resampler().down(in, taps, out);
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(kWeightOne / 2);

  for (int y = 0; y < out.height; ++y) {
    const int16_t* weights = taps.weights_of(y);
    const uint8_t* top = in.row(taps.first[y]);
    int count = taps.count;
    while (count > 1 && weights[count - 1] == 0) --count;

    for (ptrdiff_t next = 0; next < size; next += kStep) {
      const ptrdiff_t x = std::min(next, size - kStep);
      __m256i sums[4] = {half, half, half, half};
      for (int tap = 0; tap < count; tap += 2) {
        // An odd last row is paired with itself, under a weight of zero.
        const uint8_t* upper = top + tap * in.stride + x;
        const uint8_t* lower = tap + 1 < count ? upper + in.stride : upper;
        const __m256i a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(upper));
        const __m256i b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(lower));
        const __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
        const __m256i pair = repeat_pair(weights + tap);
        sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
        sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
        sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
        sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
      }
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out.row(y) + x), to_bytes(sums));
    }
  }
}

}  // namespace

const Resampler& fastest_resampler() {
  static constexpr Resampler kAvx2{"avx2", across, down};
  return __builtin_cpu_supports("avx2") ? kAvx2 : portable_resampler();
}

}  // namespace feedline

#else

const feedline::Resampler& feedline::fastest_resampler() { return portable_resampler(); }

#endif
