#include "pixel_loops.h"

#if defined(__x86_64__)

#if !defined(__clang__)  // GCC 12 warns of its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

FEEDLINE_BEGIN_TARGET("avx512f,avx512bw,avx512vnni")
#include "simd/avx512.h"

#include "simd/colour.h"
#include "simd/idct.h"
#include "simd/resize.h"
FEEDLINE_END_TARGET

const feedline::PixelLoops feedline::kAvx512Loops{"avx512", across, down, upsample, inverse_dct, to_rgb};

#endif
