#include "scan.h"

#include <algorithm>
#include <cstring>
#include <limits>

#define FEEDLINE_INLINE inline __attribute__((always_inline))

namespace feedline {
namespace {

constexpr uint8_t kFirstRestart = 0xD0;

// The stream's end is checked once per MCU, which is at most 64 symbols of 31 bits a block, plus the read-ahead.
constexpr size_t kPadding = kMaxBlocks * 64 * 4 + 32;

// From a coefficient's place in the stream to its place in the block.
constexpr std::array<uint8_t, 64> kZigzag = [] {
  std::array<uint8_t, 64> order{};
  int next = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
      if (row < 8 && column < 8) order[next++] = static_cast<uint8_t>(row * 8 + column);
    }
  }
  return order;
}();

class BitReader {
 public:
  FEEDLINE_INLINE BitReader(const uint8_t* stream, size_t position) : stream_(stream), next_(stream + position / 8) {
    refill();
    drop(position % 8);
  }

  // Brings the valid bits up to 56 or more, without a branch.
  FEEDLINE_INLINE void refill() {
    uint64_t word;
    std::memcpy(&word, next_, sizeof word);
    if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) word = __builtin_bswap64(word);
    ahead_ |= word >> valid_;
    next_ += (63 - valid_) / 8;
    valid_ |= 56;
  }

  // A symbol leaves at least 25 valid bits and a code has at most 16. So the look-up need not wait for the refill.
  template <class Table>
  FEEDLINE_INLINE auto look_up(const Table& table) {
    const auto found = table.find(ahead_);
    refill();
    return found;
  }

  FEEDLINE_INLINE void drop(unsigned bits) {
    ahead_ <<= bits;
    valid_ -= bits;
  }

  // A value's first bit is 1 if it is positive. A negative one is stored as its magnitude's complement.
  FEEDLINE_INLINE int16_t take_value(Symbol symbol) {
    const uint64_t field = ahead_ << symbol.code_bits;
    const uint64_t negative = (field >> 63) - 1;
    const uint64_t magnitude = (field ^ negative) >> 1 >> (63 - symbol.value_bits);
    drop(symbol.bits);
    return static_cast<int16_t>((magnitude ^ negative) - negative);
  }

  FEEDLINE_INLINE size_t position() const { return static_cast<size_t>(next_ - stream_) * 8 - valid_; }

 private:
  const uint8_t* stream_;
  const uint8_t* next_;
  uint64_t ahead_ = 0;
  unsigned valid_ = 0;
};

// In both readers, `covered` counts the block's coefficients so far. Zeros may run over its end; a value may not.

FEEDLINE_INLINE bool decode_ac(BitReader& reader, const SymbolTable& table, Block& block) {
  for (unsigned covered = 1;;) {
    const Symbol symbol = reader.look_up(table);
    if (symbol.bits == 0) return false;
    covered += symbol.advance;
    if (covered > 64) {
      reader.drop(symbol.bits);
      return symbol.value_bits == 0;
    }
    block[kZigzag[covered - 1]] = reader.take_value(symbol);
    if (covered == 64) return true;
  }
}

FEEDLINE_INLINE bool skip_ac(BitReader& reader, const SymbolTable& table, const LeapTable& leaps) {
  for (unsigned covered = 1;;) {
    const LeapTable::Leap leap = reader.look_up(leaps);
    const unsigned reached = covered + leap.advance;
    if (reached < 64) {
      reader.drop(leap.bits);
      covered = reached;
    } else if (reached - kEndOfBlock < 64 || reached == 64) {
      reader.drop(leap.bits);
      return true;
    } else {
      // A long code, or a full block, where the leap took the next block's first bits for more of this one.
      const Symbol symbol = reader.look_up(table);
      if (symbol.bits == 0) return false;
      reader.drop(symbol.bits);
      covered += symbol.advance;
      if (covered >= 64) return covered == 64 || symbol.value_bits == 0;
    }
  }
}

}  // namespace

void Scan::open(const ScanLayout& layout, Bytes data) {
  layout_ = layout;
  build_tables();
  unstuff(data);
  position_ = interval_ = 0;
  mcus_to_restart_ = layout.restart_interval ? layout.restart_interval : std::numeric_limits<int64_t>::max();
  std::fill_n(dc_values_, kMaxComponents, 0);
}

void Scan::build_tables() {
  bool has_dc[kMaxTables] = {}, has_ac[kMaxTables] = {};
  for (int i = 0; i < layout_.block_count; ++i) {
    const int dc = layout_.blocks[i].dc_table, ac = layout_.blocks[i].ac_table;
    if ((!has_dc[dc] && !dc_[dc].build(layout_.dc_codes[dc], SymbolTable::Kind::kDc)) ||
        (!has_ac[ac] && !ac_[ac].build(layout_.ac_codes[ac], SymbolTable::Kind::kAc))) {
      throw BadSample("corrupt", "the JPEG has an invalid Huffman table");
    }
    if (!has_ac[ac]) leaps_[ac].build(ac_[ac]);
    has_dc[dc] = has_ac[ac] = true;
  }
}

// In a file, a zero follows each data byte of 0xFF, to tell it from a marker. One copy spares the reader that test.
void Scan::unstuff(Bytes data) {
  uint8_t* const stream = scratch_.bytes(data.size + kPadding);
  const uint8_t *next = data.data, *const end = data.data + data.size;
  size_t size = 0;
  interval_ends_.clear();
  while (true) {
    const auto* mark = static_cast<const uint8_t*>(std::memchr(next, 0xFF, end - next));
    if (!mark) mark = end;
    std::memcpy(stream + size, next, mark - next);
    size += mark - next;
    while (mark != end && *mark == 0xFF) ++mark;
    if (mark == end) throw BadSample("truncated", "the JPEG has no end marker");
    next = mark + 1;
    if (*mark == 0) {
      stream[size++] = 0xFF;
      continue;
    }
    const bool restarts = layout_.restart_interval && *mark == kFirstRestart + interval_ends_.size() % 8;
    interval_ends_.push_back(size);
    if (!restarts) break;
  }
  std::memset(stream + size, 0, kPadding);
  stream_ = stream;
}

template <class BlockReader>
FEEDLINE_INLINE ScanFault Scan::walk(int64_t mcus, BlockReader read_block) {
  while (mcus > 0) {
    if (mcus_to_restart_ == 0) {
      if (interval_ + 1 == interval_ends_.size()) return ScanFault::kLostRestart;
      position_ = interval_ends_[interval_++] * 8;
      mcus_to_restart_ = layout_.restart_interval;
      std::fill_n(dc_values_, kMaxComponents, 0);
    }
    const int64_t run = std::min(mcus, mcus_to_restart_);
    const size_t end = interval_ends_[interval_] * 8;
    BitReader reader(stream_, position_);
    for (int64_t mcu = 0; mcu < run; ++mcu) {
      for (int i = 0; i < layout_.block_count; ++i) {
        const ScanLayout::BlockSource& source = layout_.blocks[i];
        const Symbol symbol = reader.look_up(dc_[source.dc_table]);
        uint16_t& dc = dc_values_[source.component];
        dc = static_cast<uint16_t>(dc + reader.take_value(symbol));
        if (symbol.bits == 0 || !read_block(reader, i, source.ac_table, static_cast<int16_t>(dc))) {
          return reader.position() > end ? ScanFault::kEndsEarly : ScanFault::kBadCode;
        }
      }
      if (reader.position() > end) return ScanFault::kEndsEarly;
    }
    position_ = reader.position();
    mcus_to_restart_ -= run;
    mcus -= run;
  }
  return ScanFault::kNone;
}

ScanFault Scan::decode(Block* const* blocks) {
  return walk(1, [&](BitReader& reader, int index, int table, int16_t dc) {
    Block& block = *blocks[index];
    block[0] = dc;
    return decode_ac(reader, ac_[table], block);
  });
}

ScanFault Scan::skip(int64_t mcus) {
  return walk(mcus,
              [&](BitReader& reader, int, int table, int16_t) { return skip_ac(reader, ac_[table], leaps_[table]); });
}

void Scan::trim() {
  scratch_.trim();
  interval_ends_ = std::vector<size_t>();
}

}  // namespace feedline
