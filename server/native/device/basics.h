// What the standard library would give, for the code in this folder.
//
// That code is compiled twice: into the native module, and by NVRTC for a GPU, where there is no standard library.
#pragma once

#ifdef __CUDACC_RTC__
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
#define FEEDLINE_UNROLL _Pragma("unroll")
#else
#include <cstdint>
#define FEEDLINE_UNROLL
#endif

namespace feedline {

constexpr int kChannels = 3;

constexpr int divide_up(int number, int divisor) { return (number + divisor - 1) / divisor; }

template <class Number>
constexpr Number lesser(Number a, Number b) {
  return b < a ? b : a;
}

template <class Number>
constexpr Number greater(Number a, Number b) {
  return a < b ? b : a;
}

constexpr int clamped(int number, int least, int most) { return lesser(greater(number, least), most); }

constexpr uint8_t to_byte(int number) { return static_cast<uint8_t>(clamped(number, 0, 255)); }

// A run of rows or of columns.
struct Span {
  int start;
  int size;
  int end() const { return start + size; }
};

struct Region {
  Span rows;
  Span columns;
};

}  // namespace feedline
