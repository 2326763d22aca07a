// A JPEG's Huffman codes as the file gives them, and look-up tables that are quicker than their `Codebook`.
#pragma once

#include <array>
#include <cstddef>

#include "device/codebook.h"

namespace feedline {

// A table as the file gives it.
struct CodeSpec {
  const uint8_t* counts;   // 16 entries: how many codes have 1, 2 ... 16 bits.
  const uint8_t* symbols;  // 256 entries, in the order of their codes.
};

// The tables below leave only long codes to this.
class Code {
 public:
  // A progressive scan ends runs of blocks: 2^n and more of them have the advance kEndOfBlock + n, and n bits of value.
  enum class Kind { kDc, kAc, kProgressiveAc };
  using Word = Codebook::Word;

  // Throws BadSample if `spec` is not a prefix code, or has a symbol that its kind cannot have.
  void assign(CodeSpec spec, Kind kind);

  // Changes whenever the code does. Files of one camera or program share their codes, and so the tables.
  uint64_t version() const { return version_; }
  const Codebook& book() const { return book_; }
  const Word* begin() const { return book_.words; }
  const Word* end() const { return book_.words + count_; }

  // As Codebook::find, in a loop that takes few registers from the lanes that it is inlined among.
  Symbol find(uint64_t ahead) const {
    const uint32_t front = static_cast<uint32_t>(ahead >> 48);
    size_t shorter = 0;
    while (shorter < 16 && front >= book_.limits[shorter]) ++shorter;
    if (shorter == 16) return {};
    const Word& word = book_.words[book_.offsets[shorter] + static_cast<int>(front >> (15 - shorter))];
    return word.symbol(ahead << shorter >> 62 & 1);
  }

 private:
  std::array<uint8_t, 16> counts_;
  std::array<uint8_t, 256> symbols_;
  bool valid_ = false;
  uint64_t version_ = 0;

  Codebook book_;
  int count_ = 0;
};

// A Symbol in one number, so that a table gives it in one load.
class PackedSymbol {
 public:
  static constexpr uint32_t kNoAnswer = 63;  // In place of its bits.

  PackedSymbol() : word_(kNoAnswer) {}
  PackedSymbol(Symbol symbol) : word_(symbol.bits | symbol.advance << 8 | uint32_t{symbol.bias} << 16) {}

  bool is_answer() const { return static_cast<uint8_t>(word_) != kNoAnswer; }
  int bits() const { return word_ & 63; }
  uint32_t advance() const { return word_ >> 8 & 255; }
  uint64_t skip(uint64_t ahead) const { return ahead << (word_ & 63); }
  int16_t value(uint64_t ahead) const { return static_cast<int16_t>((ahead >> (-word_ & 63)) + (word_ >> 16)); }

 private:
  uint32_t word_;
};

// One symbol per look-up, wherever its code and the sign of its value lie within kBits.
class SymbolTable {
 public:
  static constexpr int kBits = 11;

  void update(const Code& code);
  PackedSymbol find(uint64_t ahead) const { return entries_[ahead >> (64 - kBits)]; }

 private:
  std::array<PackedSymbol, 1 << kBits> entries_;
  uint64_t version_ = 0;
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
  uint64_t version_ = 0;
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
  uint64_t version_ = 0;
};

}  // namespace feedline
