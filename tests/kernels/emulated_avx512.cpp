// Stands in for pixel_loops_avx512.cpp on processors without AVX-512: the same code, over SIMDe's intrinsics.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7.4 gives the first of these the wrong arguments, and lacks the second.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_srai_epi32
#define _mm512_srai_epi32(a, bits) ((__m512i)((int32_t __attribute__((vector_size(64))))(a) >> (bits)))

#include "simd/avx512.h"

#include "simd/colour.h"
#include "simd/idct.h"
#include "simd/resize.h"

const feedline::PixelLoops feedline::kAvx512Loops{"avx512", across, down, upsample, inverse_dct, to_rgb};
