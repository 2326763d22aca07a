// The entropy decoder for sequential Huffman JPEGs, which is where most of a decode's time goes.
//
// It goes through a scan's MCUs (the blocks of all components over one patch of the picture) in order, and either
// decodes or skips each. Both accept exactly the same streams, so a file's verdict does not depend on its crop.
#pragma once

#include <vector>

#include "huffman.h"
#include "picture.h"

namespace feedline {

constexpr int kMaxComponents = 4;
constexpr int kMaxTables = 4;
constexpr int kMaxBlocks = 10;

using Block = int16_t[64];

struct ScanLayout {
  struct BlockSource {
    int component, dc_table, ac_table;
  };
  CodeSpec dc_codes[kMaxTables], ac_codes[kMaxTables];  // Only those that a block names are looked at.
  BlockSource blocks[kMaxBlocks];                       // Of one MCU.
  int block_count;
  unsigned restart_interval;  // In MCUs, or zero.
};

// Faults are values here, as these calls are made from within libjpeg, which no exception may cross.
enum class ScanFault { kNone, kEndsEarly, kLostRestart, kBadCode };

class Scan {
 public:
  // `data` runs from the end of the scan's header to the end of the file. Throws BadSample.
  void open(const ScanLayout& layout, Bytes data);

  // Writes the next MCU's coefficients, row by row, into blocks that hold zeros.
  ScanFault decode(Block* const* blocks);
  ScanFault skip(int64_t mcus);

  void trim();

 private:
  void build_tables();
  void unstuff(Bytes data);
  template <class BlockReader>
  ScanFault walk(int64_t mcus, BlockReader read_block);

  ScanLayout layout_;
  SymbolTable dc_[kMaxTables], ac_[kMaxTables];
  LeapTable leaps_[kMaxTables];

  Scratch scratch_;
  const uint8_t* stream_;              // The scan's bits with no stuffing and no markers, and then zeros.
  std::vector<size_t> interval_ends_;  // In bytes of the stream. One entry if there are no restarts.

  // Where the walk stands, which is all that an index would have to store to start it elsewhere.
  size_t position_;  // In bits of the stream.
  size_t interval_;
  int64_t mcus_to_restart_;
  uint16_t dc_values_[kMaxComponents];
};

}  // namespace feedline
