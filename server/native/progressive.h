// Entropy decoding of ordinary progressive JPEGs (ITU T.81, annex G), for one window of the picture.
//
// A scan that refines a block needs to know which of its coefficients are not zero, and nothing else. So a block
// outside the window is one word with a bit for each, where libjpeg keeps all 64 and tests them one by one.
//
// This judges no file. It declines whatever is unusual or damaged, and libjpeg then gives the pixels or the verdict.
#pragma once

#include "decoder.h"
#include "libjpeg.h"

namespace feedline {

// Encoders write about ten. Each costs a pass over the whole picture, however few bytes it has.
constexpr int kMaxScans = 256;

class ProgressiveDecoder {
 public:
  // `info` has started its first scan, which has all the components, and has read none of its data. Gives `sink` the
  // MCUs in `window`, or returns false.
  bool decode(const jpeg_decompress_struct& info, Region window, BlockSink& sink, Instructions instructions);

  void trim();

 private:
  class Bits;

  struct Component {
    const jpeg_component_info* info;
    int first_block;          // In an MCU.
    uint64_t* nonzero;        // For each block, row by row: bit k tells of coefficient k, in the stream's order.
    int8_t missing_bits[64];  // Of each coefficient. Negative before its first scan.
    int table;                // For the current scan.
  };

  // What a scan holds: coefficients `first` to `last`, from bit `low_bit` up, or that bit alone if it `refines`.
  struct Band {
    Component* components;
    int count;
    int first, last, low_bit;
    bool refines;
  };

  struct Table {
    uint8_t counts[16], symbols[256];
    bool defined;
  };

  bool lay_out(const jpeg_decompress_struct& info);
  bool read_tables(Bytes segment);
  bool read_band(Bytes segment, Band& band);
  bool begin_band(Band& band, int high_bit);
  bool read_scan(const Band& band, Bytes& rest, Instructions instructions);

  bool read_dc(const Band& band, Bits& bits);
  template <bool kRefines>
  bool read_ac(const Band& band, Bits& bits);
  bool read_first_values(const Band& band, Bits& bits, uint64_t& nonzero, int16_t* block, int& blocks_to_skip) const;
  bool refine_values(const Band& band, Bits& bits, uint64_t& nonzero, int16_t* block, int& blocks_to_skip) const;

  // `unseen_` for a block outside the window.
  int16_t* block_at(const Component& component, int row, int column);

  Region window_;
  int mcu_rows_, mcu_columns_, blocks_in_mcu_, component_count_;
  Component components_[kMaxComponents];
  uint8_t places_[64];  // From the stream's order to the sink's.
  Block* blocks_;       // Of the window, MCU by MCU.
  Block unseen_;

  Table dc_tables_[kMaxTables], ac_tables_[kMaxTables];
  Code dc_codes_[kMaxComponents], ac_code_;
  SymbolTable dc_symbols_[kMaxComponents], ac_symbols_;
  Stream stream_;
  Scratch block_memory_, nonzero_memory_;
};

}  // namespace feedline
