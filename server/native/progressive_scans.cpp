// The four kinds of a progressive JPEG's scans: of DC or of AC values, and their first bits or one more.
#include <cstdlib>

#include "progressive.h"
#include "vectorized.h"

namespace feedline {
namespace {

// The bits below bit `end`, which is 1 to 64.
uint64_t below(int end) { return ~uint64_t{0} >> (64 - end); }

// How many blocks after this one have nothing new either.
int blocks_after(int advance, uint64_t bits) {
  const int least = 1 << (advance - kEndOfBlock);
  return least + static_cast<int>(bits & (least - 1)) - 1;
}

}  // namespace

// Refills without a branch, and from an address that the last symbol has no part in.
class ProgressiveDecoder::Bits {
 public:
  explicit Bits(const Stream& stream) : next_(stream.data()), end_(stream.data() + stream.bits() / 8) {}

  // No block takes more than the stream's padding, so it is enough to ask after each.
  bool ran_out() const { return (next_ - end_) * 8 > count_; }

  // Of up to 56 bits.
  uint64_t take(int count) {
    if (__builtin_expect(count > count_, 0)) refill();
    const uint64_t taken = ahead_ >> 1 >> (63 - count);
    skip(count);
    return taken;
  }

  struct Read {
    int advance;  // Zero where there is no such code.
    int value;
    uint64_t bits;  // Of its code and its value.
  };
  Read take(const SymbolTable& table, const Code& code) {
    refill();
    PackedSymbol symbol = table.find(ahead_);
    if (__builtin_expect(!symbol.is_answer(), 0)) symbol = code.find(ahead_);
    const Read read{static_cast<int>(symbol.advance()), symbol.value(ahead_), ahead_ >> (-symbol.bits() & 63)};
    skip(symbol.bits());
    return read;
  }

 private:
  void refill() {
    ahead_ |= bits_at(next_, 0) >> count_;
    next_ += (63 - count_) >> 3;
    count_ |= 56;
  }
  void skip(int count) {
    ahead_ <<= count;
    count_ -= count;
  }

  const uint8_t *next_, *end_;
  uint64_t ahead_ = 0;
  int count_ = 0;  // Of the bits ahead that come from before `next_`.
};

bool ProgressiveDecoder::read_scan(const Band& given, Bytes& rest, Instructions instructions) {
  Scan scan{};
  scan.data = rest;
  stream_.clear(rest.size);
  if (!stream_.append(scan, 0, rest.size, 0)) return false;
  stream_.close();
  const size_t marker = stream_.end_in_data() - 2;
  rest = {rest.data + marker, rest.size - marker};

  bool whole;
  vectorized(instructions, [&] {
    const Band band = given;
    Bits bits(stream_);
    whole = band.first == 0 ? read_dc(band, bits)
            : band.refines  ? read_ac<true>(band, bits)
                            : read_ac<false>(band, bits);
  });
  return whole;
}

int16_t* ProgressiveDecoder::block_at(const Component& component, int row, int column) {
  const int down = component.info->MCU_height, across = component.info->MCU_width;
  row -= window_.rows.start * down;
  column -= window_.columns.start * across;
  if (row < 0 || row >= window_.rows.size * down) return unseen_;
  if (column < 0 || column >= window_.columns.size * across) return unseen_;
  const ptrdiff_t mcu = ptrdiff_t{row / down} * window_.columns.size + column / across;
  return blocks_[mcu * blocks_in_mcu_ + component.first_block + row % down * across + column % across];
}

bool ProgressiveDecoder::read_dc(const Band& band, Bits& bits) {
  int values[kMaxComponents] = {};
  Block* kept = blocks_;
  for (int row = 0; row < mcu_rows_; ++row) {
    for (int column = 0; column < mcu_columns_; ++column) {
      const bool seen = block_at(components_[0], row * components_[0].info->MCU_height,
                                 column * components_[0].info->MCU_width) != unseen_;
      for (int i = 0; i < band.count; ++i) {
        for (int left = components_[i].info->MCU_blocks; left > 0; --left) {
          if (band.refines) {
            values[i] = static_cast<int>(bits.take(1));
          } else {
            const Bits::Read read = bits.take(dc_symbols_[i], dc_codes_[i]);
            values[i] += read.value;
            if (read.advance == 0 || std::abs(values[i]) >> (15 - band.low_bit)) return false;
          }
          if (seen) (*kept++)[0] |= static_cast<int16_t>(values[i] * (1 << band.low_bit));
        }
      }
      if (bits.ran_out()) return false;
    }
  }
  return true;
}

template <bool kRefines>
bool ProgressiveDecoder::read_ac(const Band& band, Bits& bits) {
  const Component& component = *band.components;
  const int rows = static_cast<int>(component.info->height_in_blocks);
  const int columns = static_cast<int>(component.info->width_in_blocks);
  uint64_t* nonzero = component.nonzero;
  int blocks_to_skip = 0;
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column, ++nonzero) {
      if (blocks_to_skip > 0 && !(kRefines && *nonzero)) {
        --blocks_to_skip;
        continue;
      }
      int16_t* const block = block_at(component, row, column);
      const bool read = kRefines ? refine_values(band, bits, *nonzero, block, blocks_to_skip)
                                 : read_first_values(band, bits, *nonzero, block, blocks_to_skip);
      if (!read || bits.ran_out()) return false;
    }
  }
  return true;
}

bool ProgressiveDecoder::read_first_values(const Band& band, Bits& bits, uint64_t& nonzero, int16_t* block,
                                           int& blocks_to_skip) const {
  uint64_t found = 0;
  for (int k = band.first - 1; k < band.last;) {
    const Bits::Read read = bits.take(ac_symbols_, ac_code_);
    if (read.advance >= kEndOfBlock && read.advance != kSixteenZeros) {
      blocks_to_skip = blocks_after(read.advance, read.bits);
      break;
    }
    k += read.advance == kSixteenZeros ? 16 : read.advance;
    if (read.advance == 0 || k > band.last || std::abs(read.value) >> (15 - band.low_bit)) return false;
    block[places_[k]] = static_cast<int16_t>(read.value * (1 << band.low_bit));
    found |= uint64_t{read.value != 0} << k;
  }
  nonzero |= found;
  return true;
}

// A symbol's run counts only the zeros. Each other coefficient that it passes has its next bit after the symbol.
bool ProgressiveDecoder::refine_values(const Band& band, Bits& bits, uint64_t& nonzero, int16_t* block,
                                       int& blocks_to_skip) const {
  const uint64_t in_band = below(band.last + 1) & ~below(band.first), old = nonzero & in_band;
  const int step = 1 << band.low_bit;
  uint64_t corrections = 0;  // The last coefficient's is the lowest bit.
  const auto pass = [&](uint64_t coefficients) {
    int count = __builtin_popcountll(coefficients & old);
    if (__builtin_expect(count > 32, 0)) {
      corrections = corrections << 32 | bits.take(32);
      count -= 32;
    }
    corrections = corrections << count | bits.take(count);
  };

  uint64_t ahead = in_band, found = 0;
  if (blocks_to_skip > 0) {
    --blocks_to_skip;
  } else {
    while (ahead) {
      const Bits::Read read = bits.take(ac_symbols_, ac_code_);
      int run = read.advance - 1;
      if (read.advance >= kEndOfBlock) {
        if (read.advance != kSixteenZeros) {
          blocks_to_skip = blocks_after(read.advance, read.bits);
          break;
        }
        run = 15;
      }
      uint64_t zeros = ahead & ~old;
      for (int i = 0; i < 3; ++i) zeros &= zeros - (i < run);  // Most runs are short, and a branch would go wrong.
      for (int i = 3; i < run; ++i) zeros &= zeros - 1;
      if (zeros == 0 || read.advance == 0 || std::abs(read.value) > 1) return false;
      const uint64_t reached = zeros ^ (zeros - 1);
      pass(ahead & reached);
      ahead &= ~reached;
      const int k = __builtin_ctzll(zeros);
      block[places_[k]] = static_cast<int16_t>(read.value * step);
      found |= uint64_t{read.value != 0} << k;
    }
  }
  pass(ahead);
  nonzero |= found;

  if (block == unseen_ || corrections == 0) return true;
  corrections <<= 64 - __builtin_popcountll(old);
  for (uint64_t left = old; corrections; left &= left - 1, corrections <<= 1) {
    int16_t& value = block[places_[__builtin_ctzll(left)]];
    value = static_cast<int16_t>(value + (value >> 15 | 1) * (step & -static_cast<int>(corrections >> 63)));
  }
  return true;
}

}  // namespace feedline
