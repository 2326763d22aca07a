// The entry points of the device code, which NVRTC compiles from this file.
//
// A launch runs one stage for all photos of a slice. No thread waits for another or reads what another writes in the
// same launch, so a loop over the threads gives the same bytes as a GPU.
#pragma once

#include "convert.h"
#include "decode.h"
#include "resize.h"

namespace feedline::gpu {

// The share of one of a photo's `threads`.
template <class Stage>
void run_thread(const Photo& photo, int step, int thread, int threads) {
  const int items = Stage::items(photo, step);
  for (int item = thread; item < items; item += threads) Stage::work(photo, step, item);
}

#ifdef __CUDACC_RTC__

#define FEEDLINE_ENTRY(Stage)                                                                                  \
  extern "C" __global__ void run##Stage(const Photo* __restrict__ photos, int step) {                          \
    run_thread<Stage>(photos[blockIdx.y], step, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x); \
  }

#else

// The same launch, as a loop.
#define FEEDLINE_ENTRY(Stage)                                                                              \
  inline void run##Stage(const Photo* photos, int step, int count, int threads) {                          \
    for (int photo = 0; photo < count; ++photo) {                                                          \
      for (int thread = 0; thread < threads; ++thread) run_thread<Stage>(photos[photo], step, thread, threads); \
    }                                                                                                      \
  }

#endif

FEEDLINE_ENTRY(Decode)
FEEDLINE_ENTRY(Convert)
FEEDLINE_ENTRY(Weigh)
FEEDLINE_ENTRY(Resample)

}  // namespace feedline::gpu
