// Goes through a whole scan without decoding it, to check it and to find where each block ends.
//
// Restart intervals are walked side by side. A scan without them is cut into parts, and the walk of each starts at a
// guess. Huffman codes soon fall into step by themselves, and a part counts from where the true walk meets it.
#pragma once

#include "processor.h"
#include "scan.h"
#include "stream.h"

namespace feedline {

class Walker {
 public:
  // Throws BadSample unless the stream holds every block of the scan. Both must outlive the calls of `mark`.
  void walk(const Scan& scan, const Stream& stream, Instructions instructions);

  // After a walk, for MCUs in rising order.
  Mark mark(int mcu);

  void trim() { scratch_.trim(); }

 private:
  struct Lane;
  template <int kLeaps>
  struct Turn;

  static constexpr int kLanes = 4;

  void prepare();
  void walk_intervals(int count);
  void walk_parts(int count);
  void advance(Lane* lanes, int count) const;
  void finish(Lane& lane) const;
  void join(Lane& truth, const Lane& guess, const uint32_t* guessed) const;
  void check(int intervals) const;
  uint32_t start_of_interval(int interval) const { return interval ? stream_->markers()[interval - 1] : 0; }

  const Scan* scan_;
  const Stream* stream_;
  Instructions instructions_;

  StepTable dc_steps_[kMaxTables], ac_steps_[kMaxTables];
  LeapTable ac_leaps_[kMaxTables];
  SymbolTable dc_symbols_[kMaxTables];

  // A state is a block's place in the cycle times kArrivals, plus an arrival.
  static constexpr int kStates = kMaxBlocks * kArrivals;
  TableCycle cycle_;             // The one that these were made for.
  const Leap* table_[kStates];   // For the next leap,
  uint8_t shift_[kStates];       // which is indexed by the bits ahead, shifted by this.
  const Code* code_[kStates];    // For when the table has no answer. Null after an overrun.
  uint16_t base_[kStates];       // Plus that leap's advance, the next state.
  uint8_t ends_block_[kStates];  // 0 or 1.

  Scratch scratch_;
  uint32_t* ends_;  // Of each block, in bits.
  int marked_;      // The MCU that `mark_` belongs to.
  Mark mark_;
};

}  // namespace feedline
