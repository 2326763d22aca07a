#include "pixel_loops.h"

#if defined(FEEDLINE_HAS_NEON)

#include <arm_neon.h>

#include "simd/neon.h"

#include "simd/idct.h"
#include "simd/resize.h"

// NEON can store interleaved bytes. Compilers use that for the portable upsampling, and libjpeg-turbo for its colours.
const feedline::PixelLoops feedline::kNeonLoops{"neon", across, down, upsample_portably, inverse_dct, nullptr};

#endif
