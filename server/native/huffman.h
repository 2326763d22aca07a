// Look-up tables for a JPEG's Huffman codes (ITU T.81, annexes C and F).
//
// A symbol is a code and then the bits of a value. In every method, `ahead` holds the next bits of the stream from its
// top bit down.
#pragma once

#include <array>
#include <cstdint>

namespace feedline {

// A table as the file gives it.
struct CodeSpec {
  const uint8_t* counts;   // 16 entries: how many codes have 1, 2 ... 16 bits.
  const uint8_t* symbols;  // 256 entries, in the order of their codes.
};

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
  uint8_t bits;  // Code and value together. Zero where there is no such code.
  uint8_t advance;
  uint16_t bias;  // Takes the code away again, and corrects a negative value.

  int16_t value(uint64_t ahead) const { return static_cast<int16_t>((ahead >> (-bits & 63)) + bias); }
};

// One table's codes, searched by length. The tables below are quicker, and leave only long codes to this.
class Code {
 public:
  enum class Kind { kDc, kAc };

  struct Word {
    uint16_t code;
    uint8_t code_bits, value_bits, advance;

    uint8_t bits() const { return static_cast<uint8_t>(code_bits + value_bits); }
    // A value's first bit is 1 if it is positive. A negative one is stored as its magnitude's complement.
    Symbol symbol(bool positive) const {
      return {bits(), advance, static_cast<uint16_t>((positive ? 0 : 1 - (1 << value_bits)) - (code << value_bits))};
    }
  };

  // Throws BadSample if `spec` is not a prefix code, or has a symbol that its kind cannot have.
  void assign(CodeSpec spec, Kind kind);

  // Changes whenever the code does. Files of one camera or program share their codes, and so the tables.
  uint64_t edition() const { return edition_; }
  const Word* begin() const { return words_.data(); }
  const Word* end() const { return words_.data() + count_; }

  Symbol find(uint64_t ahead) const {
    const uint32_t front = static_cast<uint32_t>(ahead >> 48);
    int length = 1;
    for (int i = 0; i < 16; ++i) length += front >= limits_[i];
    if (length > 16) return {};
    const Word& word = words_[offsets_[length - 1] + static_cast<int>(front >> (16 - length))];
    return word.symbol(ahead << length >> 63);
  }

 private:
  std::array<uint8_t, 16> counts_;
  std::array<uint8_t, 256> symbols_;
  bool valid_ = false;
  uint64_t edition_ = 0;

  std::array<Word, 256> words_;  // In the order of their codes.
  int count_ = 0;
  std::array<uint32_t, 16> limits_;  // By length: the first code that is longer, filled up to 16 bits.
  std::array<int, 16> offsets_;      // By length: from a code to its place in `words_`.
};

// One symbol per look-up, wherever its code and the sign of its value lie within kBits.
class SymbolTable {
 public:
  static constexpr int kBits = 10;
  static constexpr int kLongest = 18;  // Symbols of more bits are left out.

  void update(const Code& code);
  const Symbol& find(uint64_t ahead) const { return entries_[ahead >> (64 - kBits)]; }

 private:
  std::array<Symbol, 1 << kBits> entries_;
  uint64_t edition_ = 0;
};

// Symbols without their values, for blocks that only have to be got past. Zero where not even one code fits.
using Leap = uint16_t;  // advance << 8 | bits
constexpr int kLongestLeap = 22;  // In bits. Longer ones are left out too.

// One symbol per leap.
class StepTable {
 public:
  static constexpr int kBits = 10;

  void update(const Code& code);
  const Leap* entries() const { return entries_.data(); }

 private:
  std::array<Leap, 1 << kBits> entries_;
  uint64_t edition_ = 0;
};

// As many AC symbols per leap as have their codes within kBits, and together cover at most kReach coefficients.
// Closer than that to a block's end, a leap might take the next block's first bits for more of this one.
class LeapTable {
 public:
  static constexpr int kBits = 12;
  static constexpr int kReach = 10;

  void update(const Code& code);
  const Leap* entries() const { return entries_.data(); }

 private:
  std::array<Leap, 1 << kBits> entries_;
  uint64_t edition_ = 0;
};

}  // namespace feedline
