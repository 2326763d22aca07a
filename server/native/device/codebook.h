// The symbols of a JPEG's Huffman codes (ITU T.81, annexes C and F), and the places where decoding can start.
//
// A symbol is a code and then the bits of a value. In every method, `ahead` holds the next bits of the stream from its
// top bit down.
#pragma once

#include "basics.h"

namespace feedline {

constexpr int kMaxComponents = 4;

// A symbol's advance is the number of coefficients that it covers, 1 to 16, or one of these. They lie so far apart that
// a place in the block plus an advance, called an arrival, still tells which kind of symbol led there.
constexpr int kEndOfBlock = 80;
constexpr int kSixteenZeros = 144;
constexpr int kArrivals = kSixteenZeros + 64;

// How many of its block's coefficients are behind an arrival. Zeros may run over the block's end; a value may not.
constexpr int covered_at(int arrival) {
  return arrival < kEndOfBlock ? arrival : arrival < kSixteenZeros ? 64 : arrival - kSixteenZeros + 16;
}
constexpr bool overruns(int arrival) { return arrival > 64 && arrival < kEndOfBlock; }

struct Symbol {
  uint8_t bits;  // Code and value together, at most 31. Zero where there is no such code.
  uint8_t advance;
  uint16_t bias;  // Takes the code away again, and corrects a negative value.

  int16_t value(uint64_t ahead) const { return static_cast<int16_t>((ahead >> (-bits & 63)) + bias); }
};

// One table's codes, searched by length.
struct Codebook {
  struct Word {
    uint16_t code;
    uint8_t code_bits, value_bits, advance;

    uint8_t bits() const { return static_cast<uint8_t>(code_bits + value_bits); }
    // A value's first bit is 1 if it is positive. A negative one is stored as its magnitude's complement.
    Symbol symbol(bool positive) const {
      return {bits(), advance, static_cast<uint16_t>((positive ? 0 : 1 - (1 << value_bits)) - (code << value_bits))};
    }
  };

  alignas(16) uint32_t limits[16];  // By length: the first code that is longer, filled up to 16 bits.
  int offsets[16];                  // By length: from a code to its place in `words`.
  Word words[256];                  // In the order of their codes.

  Symbol find(uint64_t ahead) const {
    const uint32_t front = static_cast<uint32_t>(ahead >> 48);
    int length = 1;
    for (int i = 0; i < 16; ++i) length += front >= limits[i];
    if (length > 16) return {};
    const Word& word = words[offsets[length - 1] + static_cast<int>(front >> (16 - length))];
    return word.symbol(ahead << length >> 63);
  }
};

// From a coefficient's place in the stream to its place in the block, counted row by row.
struct Zigzag {
  uint8_t places[64] = {};

  constexpr Zigzag() {
    int next = 0;
    for (int diagonal = 0; diagonal < 15; ++diagonal) {
      for (int step = 0; step <= diagonal; ++step) {
        const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
        if (row < 8 && column < 8) places[next++] = static_cast<uint8_t>(row * 8 + column);
      }
    }
  }
};
constexpr Zigzag kZigzag;

// All that is needed to start decoding at an MCU.
struct Mark {
  uint32_t position;            // In bits.
  uint16_t dc[kMaxComponents];  // The values that its first ones are differences from.
};

// MCUs of one row, with no restart between them.
struct Run {
  Mark start;
  int row;
  Span columns;
};

}  // namespace feedline
