#include "huffman.h"

#include <algorithm>
#include <utility>

#include "picture.h"

namespace feedline {
namespace {

int advance_of(uint8_t symbol, Code::Kind kind) {
  if (kind == Code::Kind::kDc || symbol & 15) return (symbol >> 4) + 1;
  if (symbol == 0xF0) return kSixteenZeros;
  return kEndOfBlock + (kind == Code::Kind::kProgressiveAc ? symbol >> 4 : 0);
}

Leap leap_over(const Code::Word& word) {
  return static_cast<Leap>(word.bits() > kLongestLeap ? 0 : word.advance << 8 | word.bits());
}

bool is_allowed(Leap leap) {
  constexpr Leap kBeyond = (LeapTable::kReach + 1) << 8;
  const bool within_reach = (leap < kBeyond) | (static_cast<Leap>(leap - (kEndOfBlock << 8)) < kBeyond);
  return within_reach & ((leap & 0xFF) <= kLongestLeap);
}

}  // namespace

void Code::assign(CodeSpec spec, Kind kind) {
  if (valid_ && std::equal(counts_.begin(), counts_.end(), spec.counts) &&
      std::equal(symbols_.begin(), symbols_.begin() + count_, spec.symbols)) {
    return;
  }
  const auto invalid = [] { return BadSample("corrupt", "the JPEG has an invalid Huffman table"); };
  valid_ = false;
  ++version_;
  count_ = 0;
  for (int length = 1, code = 0; length <= 16; ++length, code <<= 1) {
    const int codes = counts_[length - 1] = spec.counts[length - 1];
    if (count_ + codes > 256 || code + codes > 1 << length) throw invalid();
    book_.offsets[length - 1] = count_ - code;
    for (int i = 0; i < codes; ++i, ++count_, ++code) {
      const uint8_t symbol = symbols_[count_] = spec.symbols[count_];
      if (kind == Kind::kDc && symbol > 15) throw invalid();
      const int advance = advance_of(symbol, kind);
      const int value_bits = advance > kEndOfBlock && advance != kSixteenZeros ? advance - kEndOfBlock : symbol & 15;
      book_.words[count_] = {static_cast<uint16_t>(code), static_cast<uint8_t>(length),
                             static_cast<uint8_t>(value_bits), static_cast<uint8_t>(advance)};
    }
    book_.limits[length - 1] = static_cast<uint32_t>(code) << (16 - length);
  }
  valid_ = true;
}

void SymbolTable::update(const Code& code) {
  if (std::exchange(version_, code.version()) == code.version()) return;
  auto next = entries_.begin();
  for (const Code::Word& word : code) {
    if (word.code_bits > kBits) break;
    if (word.code_bits == kBits) {
      *next++ = word.value_bits ? PackedSymbol() : word.symbol(true);
      continue;
    }
    for (const bool positive : {false, true}) {
      next = std::fill_n(next, 1 << (kBits - word.code_bits - 1), PackedSymbol(word.symbol(positive)));
    }
  }
  std::fill(next, entries_.end(), PackedSymbol());
}

void StepTable::update(const Code& code) {
  if (std::exchange(version_, code.version()) == code.version()) return;
  auto next = entries_.begin();
  for (const Code::Word& word : code) {
    if (word.code_bits > kBits) break;
    next = std::fill_n(next, 1 << (kBits - word.code_bits), leap_over(word));
  }
  std::fill(next, entries_.end(), Leap{});
}

// A leap within `width` bits is one symbol and then the leap within the bits that it leaves. So the table grows from
// those of smaller widths by whole runs, which is quick enough to do anew for every file.
void LeapTable::update(const Code& code) {
  if (std::exchange(version_, code.version()) == code.version()) return;
  std::array<Leap, 1 << kBits> narrower;  // The table of width w starts at index 1 << w.
  for (int width = 1; width <= kBits; ++width) {
    Leap* entry = width == kBits ? entries_.data() : narrower.data() + (1 << width);
    Leap* const end = entry + (1 << width);
    for (const Code::Word& word : code) {
      if (word.code_bits > width) break;
      const Leap alone = leap_over(word);
      if (word.bits() >= width || word.advance > kReach) {
        entry = std::fill_n(entry, 1 << (width - word.code_bits), alone);
        continue;
      }
      const int size = 1 << (width - word.bits());
      const Leap* rest = narrower.data() + size;
      for (int j = 0; j < size; ++j) {
        const auto both = static_cast<Leap>(alone + rest[j]);
        entry[j] = is_allowed(both) ? both : alone;
      }
      const int run = size << word.value_bits;  // The same again for every value.
      for (int done = size; done < run; done *= 2) std::copy_n(entry, done, entry + done);
      entry += run;
    }
    std::fill(entry, end, Leap{});
  }
}

}  // namespace feedline
