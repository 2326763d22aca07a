// Look-up tables for a JPEG's Huffman codes (ITU T.81, annexes C and F).
//
// A symbol is a code and then the bits of a value. Decoding waits, symbol by symbol, for the length of the one before,
// so each table gives in one load all that is needed to move on.
#pragma once

#include <array>
#include <cstdint>

namespace feedline {

// A table as the file gives it.
struct CodeSpec {
  const uint8_t* counts;   // 16 entries: how many codes have 1, 2 ... 16 bits.
  const uint8_t* symbols;  // 256 entries, in the order of their codes.
};

// Added to a coefficient's index by the end-of-block symbol. Nothing else takes an index that far.
constexpr int kEndOfBlock = 128;

struct Symbol {
  uint8_t bits;     // Code and value together. Zero where there is no such code.
  uint8_t advance;  // Coefficients covered: the zeros before the value and the value itself, or kEndOfBlock.
  uint8_t code_bits;
  uint8_t value_bits;
};

// One symbol per look-up. In every method, `ahead` holds the next bits of the stream from its top bit down.
class SymbolTable {
 public:
  enum class Kind { kDc, kAc };

  // False if `spec` is not a prefix code, or has a symbol that its kind cannot have.
  bool build(CodeSpec spec, Kind kind);

  Symbol find(uint64_t ahead) const {
    const Symbol symbol = short_[ahead >> (64 - kShortBits)];
    return __builtin_expect(symbol.bits != 0, 1) ? symbol : find_long(ahead);
  }

 private:
  friend class LeapTable;
  static constexpr int kShortBits = 10;

  Symbol find_long(uint64_t ahead) const {
    const uint32_t code = static_cast<uint32_t>(ahead >> 48);
    for (int length = kShortBits + 1; length <= 16; ++length) {
      if (code < limit_[length]) return symbols_[offset_[length] + static_cast<int>(code >> (16 - length))];
    }
    return {};
  }

  std::array<Symbol, 1 << kShortBits> short_;
  std::array<Symbol, 256> symbols_;  // In the order of their codes.
  int count_;
  std::array<uint32_t, 17> limit_;  // By length: the first code that is longer, filled up to 16 bits.
  std::array<int, 17> offset_;      // By length: from a code to its place in `symbols_`.
};

// Several AC symbols per look-up, without their values: for blocks that only have to be got past.
class LeapTable {
 public:
  // All the symbols whose codes lie within the next kBits, up to the end of the block.
  struct Leap {
    unsigned bits;
    unsigned advance;  // Under 64, plus kEndOfBlock if the last symbol is that. kNoLeap if not even one fits.
  };
  static constexpr unsigned kNoLeap = 64;

  void build(const SymbolTable& table);

  Leap find(uint64_t ahead) const {
    const unsigned entry = entries_[ahead >> (64 - kBits)];
    return {entry & 0xFF, entry >> 8};
  }

 private:
  static constexpr int kBits = 12;

  std::array<uint16_t, 1 << kBits> entries_;  // advance << 8 | bits
};

}  // namespace feedline
