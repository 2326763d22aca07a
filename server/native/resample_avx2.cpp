#include "resample.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <algorithm>
#include <cstring>

namespace feedline {
namespace {

constexpr ptrdiff_t kVectorBytes = sizeof(__m256i);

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

FEEDLINE_AVX2 inline __m256i in_both_halves(__m128i half) { return _mm256_broadcastsi128_si256(half); }

struct RowPair {
  const uint8_t *upper, *lower;
  uint8_t *upper_out, *lower_out;
};

// The sums of one output pixel in two rows, one in each half of a vector, over the taps that one load holds.
template <int kPairs>
FEEDLINE_AVX2 inline __m256i add_taps(__m256i sums, const RowPair& rows, ptrdiff_t at, const int16_t* weights) {
  // Each puts the same channel of two neighbouring pixels side by side, as 16-bit numbers. There is no sixth pixel.
  const __m128i pairs[] = {_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1),
                           _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1),
                           _mm_setr_epi8(12, -1, -1, -1, 13, -1, -1, -1, 14, -1, -1, -1, -1, -1, -1, -1)};
  const __m256i pixels = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(rows.lower + at),
                                             reinterpret_cast<const __m128i*>(rows.upper + at));
  for (int i = 0; i < kPairs; ++i) {
    const __m256i pair = _mm256_shuffle_epi8(pixels, in_both_halves(pairs[i]));
    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pair, repeat_pair(weights + 2 * i)));
  }
  return sums;
}

// Four pixels of both rows, in the first 12 bytes of each half. A `kCount` above zero is at least taps.count.
template <int kCount>
FEEDLINE_AVX2 inline __m256i four_pixels(const RowPair& rows, const int* first, const int16_t* weights,
                                         ptrdiff_t stride) {
  __m256i sums[4];
  for (int i = 0; i < 4; ++i) {
    const ptrdiff_t at = ptrdiff_t{first[i]} * kChannels;
    sums[i] = _mm256_set1_epi32(kWeightOne / 2);
    if constexpr (kCount > 0) {
      sums[i] = add_taps<divide_up(kCount, 2)>(sums[i], rows, at, weights + i * stride);
    } else {
      for (ptrdiff_t tap = 0; tap < stride; tap += kTapGroup) {
        sums[i] = add_taps<kTapGroup / 2>(sums[i], rows, at + tap * kChannels, weights + i * stride + tap);
      }
    }
  }
  return _mm256_shuffle_epi8(to_bytes(sums),
                             in_both_halves(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1)));
}

template <int kCount>
FEEDLINE_AVX2 void two_rows_across(RowPair rows, const Taps& taps) {
  const ptrdiff_t stride = kCount ? divide_up(kCount, kTapGroup) * kTapGroup : taps.stride, width = taps.outputs();
  const int* first = taps.first.data();
  const int16_t* weights = taps.weights.data();
  ptrdiff_t x = 0;
  for (; x + 6 <= width; x += 4) {  // The next step writes over the four bytes too many.
    _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(rows.lower_out + x * kChannels),
                         reinterpret_cast<__m128i*>(rows.upper_out + x * kChannels),
                         four_pixels<kCount>(rows, first + x, weights + x * stride, stride));
  }
  for (; x < width; x += 4) {
    x = std::min(x, width - 4);
    uint8_t pixels[32];
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(pixels),
                        four_pixels<kCount>(rows, first + x, weights + x * stride, stride));
    std::memcpy(rows.upper_out + x * kChannels, pixels, 4 * kChannels);
    std::memcpy(rows.lower_out + x * kChannels, pixels + 16, 4 * kChannels);
  }
}

// A window's rows are too short for the processor to learn to fetch them early.
constexpr int kPrefetchRows = 4;

void across(Picture in, const Taps& taps, Canvas out) {
  // A load may reach this far beyond its row, under weights of zero. So the last row is read from a longer copy.
  constexpr ptrdiff_t kOverreach = 16 - kChannels;
  if (out.width < 4 || in.stride < kOverreach) return portable_resampler().across(in, taps, out);
  std::vector<uint8_t> last_row(in.row_bytes() + kOverreach);
  std::memcpy(last_row.data(), in.row(in.height - 1), in.row_bytes());
  const auto row = [&](int y) { return y + 1 < in.height ? in.row(y) : last_row.data(); };

  const auto two_rows = taps.count <= 2   ? two_rows_across<2>
                        : taps.count <= 4 ? two_rows_across<4>
                        : taps.count == 5 ? two_rows_across<5>
                                          : two_rows_across<0>;
  for (int y = 0; y < in.height; y += 2) {
    const int below = std::min(y + 1, in.height - 1);
    for (int ahead = y + kPrefetchRows; ahead < std::min(y + kPrefetchRows + 2, in.height); ++ahead) {
      for (ptrdiff_t x = 0; x < in.row_bytes(); x += 64) __builtin_prefetch(in.row(ahead) + x);
    }
    two_rows({row(y), row(below), out.row(y), out.row(below)}, taps);
  }
}

// One row of the output from `count` rows. A `kCount` above zero is that count, known to the compiler.
template <int kCount>
FEEDLINE_AVX2 void one_row_down(const uint8_t* top, ptrdiff_t stride, const int16_t* __restrict weights, int count,
                                uint8_t* __restrict out, ptrdiff_t size) {
  if (kCount) count = kCount;
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(kWeightOne / 2);
  for (ptrdiff_t next = 0; next < size; next += kVectorBytes) {
    const ptrdiff_t x = std::min(next, size - kVectorBytes);
    __m256i sums[4] = {half, half, half, half};
    for (int tap = 0; tap < count; tap += 2) {
      // An odd last row is paired with itself, under a weight of zero.
      const uint8_t* upper = top + tap * stride + x;
      const uint8_t* lower = tap + 1 < count ? upper + stride : upper;
      const __m256i a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(upper));
      const __m256i b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(lower));
      const __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
      const __m256i pair = repeat_pair(weights + tap);
      sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
      sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
      sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
      sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + x), to_bytes(sums));
  }
}

void down(Picture in, const Taps& taps, Canvas out) {
  if (out.row_bytes() < kVectorBytes) return portable_resampler().down(in, taps, out);
  constexpr decltype(&one_row_down<0>) kByCount[] = {one_row_down<0>, one_row_down<1>, one_row_down<2>, one_row_down<3>,
                                                     one_row_down<4>};
  for (int y = 0; y < out.height; ++y) {
    const int16_t* weights = taps.weights_of(y);
    int count = taps.count;
    while (count > 1 && weights[count - 1] == 0) --count;
    kByCount[count <= 4 ? count : 0](in.row(taps.first[y]), in.stride, weights, count, out.row(y), out.row_bytes());
  }
}

}  // namespace

const Resampler& resampler_for(Instructions instructions) {
  static constexpr Resampler kAvx2{"avx2", across, down};
  return instructions == Instructions::kAvx2 ? kAvx2 : portable_resampler();
}

}  // namespace feedline

#else

const feedline::Resampler& feedline::resampler_for(Instructions) { return portable_resampler(); }

#endif
