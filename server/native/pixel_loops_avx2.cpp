#include "pixel_loops.h"

#if defined(__x86_64__)

#include <immintrin.h>

FEEDLINE_BEGIN_TARGET("avx2")
#include "simd/avx2.h"

#include "simd/colour.h"
#include "simd/idct.h"
#include "simd/resize.h"
FEEDLINE_END_TARGET

const feedline::PixelLoops feedline::kAvx2Loops{"avx2", across, down, upsample, inverse_dct, to_rgb};

#endif
