#include "idct_avx2.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include "processor.h"

namespace feedline {
namespace {

FEEDLINE_AVX2 FEEDLINE_INLINE __m256i weigh(__m256i pairs, int16_t first, int16_t second) {
  return _mm256_madd_epi16(pairs, _mm256_set1_epi32(second * 65536 + static_cast<uint16_t>(first)));
}

// Eight transforms of one dimension. libjpeg's butterflies never round, so they can be multiplied out to these weights.
template <int kShift, int kLevel>
FEEDLINE_AVX2 FEEDLINE_INLINE void transform(const __m256i (&in)[4], __m256i (&out)[8]) {
  const auto& [in04, in26, in13, in57] = in;
  const __m256i offset = _mm256_set1_epi32((2 * kLevel + 1) << (kShift - 1));
  const __m256i sum = _mm256_add_epi32(weigh(in04, 8192, 8192), offset), outer = weigh(in26, 10703, 4433);
  const __m256i difference = _mm256_add_epi32(weigh(in04, 8192, -8192), offset), inner = weigh(in26, 4433, -10704);
  const __m256i even[] = {_mm256_add_epi32(sum, outer), _mm256_add_epi32(difference, inner),
                          _mm256_sub_epi32(difference, inner), _mm256_sub_epi32(sum, outer)};
  const __m256i odd[] = {_mm256_add_epi32(weigh(in13, 11363, 9633), weigh(in57, 6437, 2260)),
                         _mm256_add_epi32(weigh(in13, 9633, -2259), weigh(in57, -11362, -6436)),
                         _mm256_add_epi32(weigh(in13, 6437, -11362), weigh(in57, 2261, 9633)),
                         _mm256_add_epi32(weigh(in13, 2260, -6436), weigh(in57, 9633, -11363))};
  for (int i = 0; i < 4; ++i) {
    out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd[i]), kShift);
    out[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd[i]), kShift);
  }
}

// Of each half of `a` and then of `b`, the 32-bit items 0 and 2, or 1 and 3.
template <bool kOdd>
FEEDLINE_AVX2 FEEDLINE_INLINE __m256i every_other(__m256i a, __m256i b) {
  return _mm256_castps_si256(_mm256_shuffle_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), kOdd ? 0xDD : 0x88));
}

// Four columns as bytes, row by row.
FEEDLINE_AVX2 FEEDLINE_INLINE __m256i to_rows(const __m256i* columns) {
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packs_epi32(columns[0], columns[1]), _mm256_packs_epi32(columns[2], columns[3]));
  return _mm256_shuffle_epi8(
      bytes, _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)));
}

FEEDLINE_AVX2 FEEDLINE_INLINE void store_two_rows(__m128i rows, uint8_t* out, ptrdiff_t stride) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), rows);
  _mm_storeh_pi(reinterpret_cast<__m64*>(out + stride), _mm_castsi128_ps(rows));
}

FEEDLINE_AVX2 FEEDLINE_INLINE bool one_block(const __m256i* block, const __m256i* quantizers, uint8_t* out,
                                             ptrdiff_t stride) {
  __m256i pairs[4], rows[8], columns[8];
  for (int i = 0; i < 4; ++i) pairs[i] = _mm256_mullo_epi16(block[i], quantizers[i]);
  transform<11, 0>(pairs, rows);

  __m256i signs = _mm256_setzero_si256();  // Set by whatever needs more than 15 bits.
  for (int i = 0; i < 4; ++i) {
    pairs[i] = _mm256_packs_epi32(rows[2 * i], rows[2 * i + 1]);
    signs = _mm256_or_si256(signs, _mm256_add_epi16(pairs[i], _mm256_set1_epi16(1 << 14)));
  }
  if (_mm256_movemask_epi8(signs) & 0xAAAAAAAA) return false;

  const __m256i top[] = {every_other<false>(pairs[0], pairs[1]), every_other<true>(pairs[0], pairs[1])};
  const __m256i bottom[] = {every_other<false>(pairs[2], pairs[3]), every_other<true>(pairs[2], pairs[3])};
  for (int i = 0; i < 2; ++i) {
    pairs[i] = _mm256_permute2x128_si256(top[i], bottom[i], 0x20);
    pairs[i + 2] = _mm256_permute2x128_si256(top[i], bottom[i], 0x31);
  }
  transform<18, 128>(pairs, columns);

  const __m256i left = to_rows(columns), right = to_rows(columns + 4);
  const __m256i rows0145 = _mm256_unpacklo_epi32(left, right), rows2367 = _mm256_unpackhi_epi32(left, right);
  store_two_rows(_mm256_castsi256_si128(rows0145), out, stride);
  store_two_rows(_mm256_castsi256_si128(rows2367), out + 2 * stride, stride);
  store_two_rows(_mm256_extracti128_si256(rows0145, 1), out + 4 * stride, stride);
  store_two_rows(_mm256_extracti128_si256(rows2367, 1), out + 6 * stride, stride);
  return true;
}

FEEDLINE_AVX2 bool all_blocks(const BlockRun& run, const __m256i* quantizers) {
  for (int i = 0; i < run.count; ++i) {
    const auto* block = reinterpret_cast<const __m256i*>(run.blocks + i * run.step);
    if (!one_block(block, quantizers, run.out + i * run.out_step, run.stride)) return false;
  }
  return true;
}

}  // namespace

bool inverse_dct_avx2(const BlockRun& run, const Block& quantizers) {
  return all_blocks(run, reinterpret_cast<const __m256i*>(quantizers));
}

}  // namespace feedline

#else

bool feedline::inverse_dct_avx2(const BlockRun&, const Block&) { return false; }

#endif
