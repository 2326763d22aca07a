// Plain loops, which the compiler turns into vector code twice: for any processor, and for those with AVX2.
#pragma once

#include "processor.h"

namespace feedline {

template <class Work>
FEEDLINE_AVX2 __attribute__((flatten)) void with_avx2(Work work) {
  work();
}

// All that `work` calls must be defined in the same file, or it is compiled for the baseline alone.
template <class Work>
void vectorized(Instructions instructions, Work work) {
  includes_avx2(instructions) ? with_avx2(work) : work();
}

}  // namespace feedline
