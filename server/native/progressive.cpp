// The segments between a progressive JPEG's scans. progressive_scans.cpp reads the scans themselves.
#include "progressive.h"

#include <numeric>

namespace feedline {
namespace {

constexpr uint8_t kTablesMarker = 0xC4, kEndMarker = 0xD9, kScanMarker = 0xDA;
constexpr int kHighestLowBit = 13;

Bytes after(Bytes bytes, size_t count) { return {bytes.data + count, bytes.size - count}; }

}  // namespace

bool ProgressiveDecoder::decode(const jpeg_decompress_struct& info, Region window, BlockSink& sink,
                                Instructions instructions) {
  window_ = window;
  for (int k = 0; k < 64; ++k) places_[k] = sink.layout()[kZigzag.places[k]];
  if (!lay_out(info)) return false;

  Band band{components_, component_count_, info.Ss, info.Se, info.Al, false};
  Bytes rest{info.src->next_input_byte, info.src->bytes_in_buffer};
  if (!begin_band(band, info.Ah) || !read_scan(band, rest, instructions)) return false;
  for (int scans = 1;;) {
    if (rest.size < 2 || rest.data[0] != 0xFF) return false;
    const uint8_t marker = rest.data[1];
    if (marker == kEndMarker) break;
    const size_t length = rest.size < 4 ? 0 : rest.data[2] << 8 | rest.data[3];
    if (length < 2 || length > rest.size - 2) return false;
    const Bytes segment{rest.data + 4, length - 2};
    rest = after(rest, 2 + length);
    const bool read = marker == kScanMarker
                          ? ++scans <= kMaxScans && read_band(segment, band) && read_scan(band, rest, instructions)
                          : marker == kTablesMarker && read_tables(segment);
    if (!read) return false;
  }
  for (int i = 0; i < component_count_; ++i) {
    if (std::count(components_[i].missing_bits, components_[i].missing_bits + 64, 0) != 64) return false;
  }

  for (int row = 0; row < window.rows.size; ++row) {
    sink.take(window.rows.start + row, window.columns, blocks_ + ptrdiff_t{row} * window.columns.size * blocks_in_mcu_);
  }
  return true;
}

bool ProgressiveDecoder::lay_out(const jpeg_decompress_struct& info) {
  mcu_rows_ = static_cast<int>(info.MCU_rows_in_scan);
  mcu_columns_ = static_cast<int>(info.MCUs_per_row);
  blocks_in_mcu_ = info.blocks_in_MCU;
  component_count_ = info.comps_in_scan;
  const size_t mcus = size_t{1} * mcu_rows_ * mcu_columns_, blocks = mcus * blocks_in_mcu_;
  if (blocks > 8 * info.src->bytes_in_buffer) return false;  // Each takes a bit at least.

  uint64_t* const nonzero = nonzero_memory_.items<uint64_t>(blocks);
  std::fill_n(nonzero, blocks, 0);
  const size_t kept = size_t{1} * window_.rows.size * window_.columns.size * blocks_in_mcu_;
  // libjpeg's inverse DCT needs its blocks aligned.
  uint8_t* const memory = block_memory_.bytes((kept + 1) * sizeof(Block));
  blocks_ = reinterpret_cast<Block*>(memory + -reinterpret_cast<uintptr_t>(memory) % sizeof(Block));
  std::memset(blocks_, 0, kept * sizeof(Block));

  for (int i = 0, first_block = 0; i < component_count_; first_block += info.cur_comp_info[i++]->MCU_blocks) {
    const jpeg_component_info* const component = info.cur_comp_info[i];
    if (component != &info.comp_info[i]) return false;
    if (i > 0 && component->component_id <= component[-1].component_id) return false;  // Two might share a name.
    components_[i] = {component, first_block, nonzero + mcus * first_block, {}, component->dc_tbl_no};
    std::fill_n(components_[i].missing_bits, 64, -1);
  }

  const auto copy = [](const JHUFF_TBL* from, Table& to) {
    to.defined = from != nullptr;
    if (!from) return;
    std::copy_n(from->bits + 1, 16, to.counts);
    std::copy_n(from->huffval, 256, to.symbols);
  };
  for (int i = 0; i < kMaxTables; ++i) {
    copy(info.dc_huff_tbl_ptrs[i], dc_tables_[i]);
    copy(info.ac_huff_tbl_ptrs[i], ac_tables_[i]);
  }
  return true;
}

bool ProgressiveDecoder::read_tables(Bytes segment) {
  while (segment.size > 16) {
    const int kind = segment.data[0] >> 4, number = segment.data[0] & 15;
    const size_t count = std::accumulate(segment.data + 1, segment.data + 17, size_t{0});
    if (kind > 1 || number >= kMaxTables || count > 256 || 17 + count > segment.size) return false;
    Table& table = (kind ? ac_tables_ : dc_tables_)[number];
    std::copy_n(segment.data + 1, 16, table.counts);
    std::copy_n(segment.data + 17, count, table.symbols);
    table.defined = true;
    segment = after(segment, 17 + count);
  }
  return segment.size == 0;
}

// Takes scans of all the components, and AC scans of one.
bool ProgressiveDecoder::read_band(Bytes segment, Band& band) {
  const int count = segment.size ? segment.data[0] : 0;
  if (count == 0 || segment.size != size_t{4} + 2 * count) return false;
  const uint8_t *const named = segment.data + 1, *const numbers = named + 2 * count;
  band = {components_, count, numbers[0], numbers[1], numbers[2] & 15, false};
  if (count != (band.first == 0 ? component_count_ : 1)) return false;
  Component* const last = components_ + component_count_ - count;
  while (band.components < last && band.components->info->component_id != named[0]) ++band.components;
  for (int i = 0; i < count; ++i) {
    if (band.components[i].info->component_id != named[2 * i]) return false;
    band.components[i].table = band.first == 0 ? named[2 * i + 1] >> 4 : named[2 * i + 1] & 15;
  }
  return begin_band(band, numbers[2] >> 4);
}

// Checks that the scan follows on from those before it, and makes its look-up tables.
bool ProgressiveDecoder::begin_band(Band& band, int high_bit) {
  const bool dc = band.first == 0;
  band.refines = high_bit != 0;
  if (dc ? band.last != 0 : band.last < band.first || band.last > 63) return false;
  if (!dc && band.components->missing_bits[0] < 0) return false;
  if (band.low_bit > kHighestLowBit || (band.refines && band.low_bit != high_bit - 1)) return false;
  for (int i = 0; i < band.count; ++i) {
    Component& component = band.components[i];
    for (int k = band.first; k <= band.last; ++k) {
      if (component.missing_bits[k] != (band.refines ? high_bit : -1)) return false;
      component.missing_bits[k] = static_cast<int8_t>(band.low_bit);
    }
    if (dc && band.refines) continue;  // Its bits come without a code.
    if (component.table >= kMaxTables) return false;
    const Table& table = (dc ? dc_tables_ : ac_tables_)[component.table];
    Code& code = dc ? dc_codes_[i] : ac_code_;
    if (!table.defined) return false;
    try {
      code.assign({table.counts, table.symbols}, dc ? Code::Kind::kDc : Code::Kind::kProgressiveAc);
    } catch (const BadSample&) {
      return false;
    }
    if (code.book().limits[15] == 1 << 16) return false;  // libjpeg refuses a code of all ones.
    (dc ? dc_symbols_[i] : ac_symbols_).update(code);
  }
  return true;
}

void ProgressiveDecoder::trim() {
  stream_.trim();
  block_memory_.trim();
  nonzero_memory_.trim();
}

}  // namespace feedline
