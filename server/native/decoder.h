// Decodes runs of MCUs to their coefficients, several side by side.
#pragma once

#include "lanes.h"
#include "scan.h"
#include "stream.h"

namespace feedline {

class BlockSink {
 public:
  virtual const BlockLayout& layout() const = 0;

  // The blocks of some MCUs of one row. Rows come in no fixed order.
  virtual void take(int row, Span columns, Block* blocks) = 0;

 protected:
  ~BlockSink() = default;
};

class Decoder {
 public:
  // The runs are taken to be sound, as a walk finds them. Any others give wrong blocks or false, but do no harm.
  bool decode(const Scan& scan, const Stream& stream, const std::vector<Run>& runs, BlockSink& sink,
              Instructions instructions);

 private:
  struct Lane;
  struct Turn;

  static constexpr int kLanes = 3;

  // The bits of one refill nearly always last for a turn. A lane may go on for a turn beyond its stop, and a block
  // takes two symbols at least.
  static constexpr int kSymbolsInTurn = 6;
  static constexpr int kSpareBlocks = (kSymbolsInTurn + 1) / 2;

  struct Cursor {
    const uint8_t* byte;  // Where the lane was last refilled.
    char* stop;           // The end of the blocks that its batch is to hold.
  };

  // Few enough to stay in the fastest cache until the sink has had them.
  static constexpr int kBatchBlocks = 30;
  struct Batch {
    alignas(64) Block blocks[kBatchBlocks + kSpareBlocks];
    Run rest;  // Starts with the first of the blocks.
  };

  void prepare(const Scan& scan, const BlockLayout& layout);
  static void hand_over(const Scan& scan, Batch& batch, int mcus, BlockSink& sink);

  SymbolTable dc_symbols_[kMaxTables], ac_symbols_[kMaxTables];

  // A state is a block's place in the cycle times kArrivals, plus an arrival.
  static constexpr int kStates = kMaxBlocks * kArrivals;
  TableCycle cycle_;  // These two are what the states were made for.
  BlockLayout layout_;
  const SymbolTable* table_[kStates];  // For the next symbol.
  const Code* code_[kStates];          // For when the table has no answer.
  uint32_t base_[kStates];             // Plus that symbol's advance, the next state.
  uint8_t place_[kStates];             // In the block, of the value that led here. Zeros go where there is a zero.
  size_t stride_[kStates];             // In bytes, to the block of the next symbol.

  Cursor cursors_[kLanes];
  Batch batches_[kLanes];
};

}  // namespace feedline
