// Only the functions marked for it use more than the baseline instructions, so the module loads on any processor.
#pragma once

#define FEEDLINE_INLINE inline __attribute__((always_inline))

#if defined(__x86_64__)
#define FEEDLINE_AVX2 __attribute__((target("avx2,bmi,bmi2,movbe,popcnt")))
#else
#define FEEDLINE_AVX2
#endif

// These mark every function that is defined between them. Include shared headers before, or the linker may pick a
// marked copy of an inline function for all its callers.
#define FEEDLINE_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FEEDLINE_BEGIN_TARGET(features) \
  FEEDLINE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FEEDLINE_END_TARGET FEEDLINE_PRAGMA(clang attribute pop)
#else
#define FEEDLINE_BEGIN_TARGET(features) FEEDLINE_PRAGMA(GCC push_options) FEEDLINE_PRAGMA(GCC target(features))
#define FEEDLINE_END_TARGET FEEDLINE_PRAGMA(GCC pop_options)
#endif

#if defined(__aarch64__) && defined(__AARCH64EL__)
#define FEEDLINE_HAS_NEON
#endif

namespace feedline {

// All of them give the same bytes.
enum class Instructions { kPortable, kAvx2, kAvx512, kNeon };

constexpr bool includes_avx2(Instructions instructions) {
  return instructions == Instructions::kAvx2 || instructions == Instructions::kAvx512;
}

inline Instructions best_instructions() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2")) {
    return Instructions::kPortable;
  }
  // No loop needs VBMI2. It marks Ice Lake, Zen 4 and later, which keep their clock rate under 512-bit instructions.
  const bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni") &&
                    __builtin_cpu_supports("avx512vbmi2");
  return wide ? Instructions::kAvx512 : Instructions::kAvx2;
#elif defined(FEEDLINE_HAS_NEON)
  return Instructions::kNeon;
#else
  return Instructions::kPortable;
#endif
}

inline Instructions instructions_with(bool simd) { return simd ? best_instructions() : Instructions::kPortable; }

}  // namespace feedline
