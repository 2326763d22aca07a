// A JPEG's Huffman codes as the file gives them, and look-up tables that are quicker than their `Codebook`.
#pragma once

#include <array>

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
  enum class Kind { kDc, kAc };
  using Word = Codebook::Word;

  // Throws BadSample if `spec` is not a prefix code, or has a symbol that its kind cannot have.
  void assign(CodeSpec spec, Kind kind);

  // Changes whenever the code does. Files of one camera or program share their codes, and so the tables.
  uint64_t version() const { return version_; }
  const Codebook& book() const { return book_; }
  const Word* begin() const { return book_.words; }
  const Word* end() const { return book_.words + count_; }

  Symbol find(uint64_t ahead) const { return book_.find(ahead); }

 private:
  std::array<uint8_t, 16> counts_;
  std::array<uint8_t, 256> symbols_;
  bool valid_ = false;
  uint64_t version_ = 0;

  Codebook book_;
  int count_ = 0;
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
