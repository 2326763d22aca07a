// Only the functions marked for it use more than the baseline instructions, so the module loads on any processor.
#pragma once

#define FEEDLINE_INLINE inline __attribute__((always_inline))

#if defined(__x86_64__)
#define FEEDLINE_AVX2 __attribute__((target("avx2,bmi,bmi2")))
#else
#define FEEDLINE_AVX2
#endif

namespace feedline {

// Both give the same bytes.
enum class Instructions { kPortable, kAvx2 };

inline Instructions best_instructions() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
    return Instructions::kAvx2;
  }
#endif
  return Instructions::kPortable;
}

}  // namespace feedline
