#include "huffman.h"

#include <algorithm>

namespace feedline {
namespace {

constexpr uint8_t kSixteenZeros = 0xF0;

Symbol describe(uint8_t symbol, int code_bits, SymbolTable::Kind kind) {
  const int value_bits = symbol & 15;
  const bool ends_block = kind == SymbolTable::Kind::kAc && value_bits == 0 && symbol != kSixteenZeros;
  return {static_cast<uint8_t>(code_bits + value_bits),
          static_cast<uint8_t>(ends_block ? kEndOfBlock : (symbol >> 4) + 1), static_cast<uint8_t>(code_bits),
          static_cast<uint8_t>(value_bits)};
}

}  // namespace

bool SymbolTable::build(CodeSpec spec, Kind kind) {
  auto next_short = short_.begin();
  int code = 0;
  count_ = 0;
  for (int length = 1; length <= 16; ++length, code <<= 1) {
    const int codes = spec.counts[length - 1];
    if (count_ + codes > 256 || code + codes > 1 << length) return false;
    offset_[length] = count_ - code;
    for (int i = 0; i < codes; ++i, ++count_) {
      if (kind == Kind::kDc && spec.symbols[count_] > 15) return false;
      const Symbol symbol = symbols_[count_] = describe(spec.symbols[count_], length, kind);
      if (length <= kShortBits) next_short = std::fill_n(next_short, 1 << (kShortBits - length), symbol);
    }
    code += codes;
    limit_[length] = static_cast<uint32_t>(code) << (16 - length);
  }
  std::fill(next_short, short_.end(), Symbol{});
  return true;
}

// A leap within `width` bits is one symbol and then the leap within the bits that it leaves. So the table grows from
// those of smaller widths by whole runs, which is quick enough to do anew for every file.
void LeapTable::build(const SymbolTable& table) {
  std::array<uint16_t, 1 << kBits> narrower;  // The table of width w starts at index 1 << w.
  for (int width = 1; width <= kBits; ++width) {
    uint16_t* entry = width == kBits ? entries_.data() : narrower.data() + (1 << width);
    uint16_t* const end = entry + (1 << width);
    for (int i = 0; i < table.count_ && table.symbols_[i].code_bits <= width; ++i) {
      const Symbol symbol = table.symbols_[i];
      const auto alone = static_cast<uint16_t>(symbol.advance << 8 | symbol.bits);
      if (symbol.bits >= width || symbol.advance == kEndOfBlock) {
        entry = std::fill_n(entry, 1 << (width - symbol.code_bits), alone);
        continue;
      }
      const int size = 1 << (width - symbol.bits);
      const uint16_t* rest = narrower.data() + size;
      for (int j = 0; j < size; ++j) {
        const auto both = static_cast<uint16_t>(alone + rest[j]);
        entry[j] = both & (64 << 8) ? alone : both;  // No block has room for an advance of 64.
      }
      const int run = size << symbol.value_bits;  // The same again for every value.
      for (int done = size; done < run; done *= 2) std::copy_n(entry, done, entry + done);
      entry += run;
    }
    std::fill(entry, end, static_cast<uint16_t>(width == kBits ? kNoLeap << 8 : 0));
  }
}

}  // namespace feedline
