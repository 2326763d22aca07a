#include "decoder.h"

#include <cstring>

namespace feedline {

// What a lane needs for every symbol. The rest is in its Cursor, which is volatile to keep it out of the few
// registers that three lanes leave.
struct Decoder::Lane {
  uint64_t ahead;  // What is left of 63 bits from the cursor on, and then a one, whose place tells how many are gone.
  size_t state;
  char* block;

  FEEDLINE_INLINE void refill(volatile Cursor& cursor) {
    const size_t gone = static_cast<unsigned>(__builtin_ctzll(ahead));
    const uint8_t* const byte = cursor.byte + gone / 8;
    cursor.byte = byte;
    ahead = (bits_at(byte, 0) | 1) << gone % 8;
  }
};

struct Decoder::Turn {
  Decoder& decoder;

  template <class... Lanes>
  FEEDLINE_INLINE bool operator()(Lanes&... lanes) const {
    volatile Cursor* cursor = decoder.cursors_;
    if (((lanes.block >= cursor++->stop) || ...)) return false;
    cursor = decoder.cursors_;
    (lanes.refill(*cursor++), ...);
#pragma GCC unroll 8
    for (int i = 0; i < kSymbolsInTurn; ++i) {
      cursor = decoder.cursors_;
      (take_symbol(lanes, *cursor++, i == 0), ...);
    }
    return true;
  }

  FEEDLINE_INLINE void take_symbol(Lane& lane, volatile Cursor& cursor, bool refilled) const {
    PackedSymbol symbol = decoder.table_[lane.state]->find(lane.ahead);
    uint64_t rest = symbol.skip(lane.ahead);
    // Once a bit is gone, one test finds both a table with no answer and a lane with too few bits left.
    if (__builtin_expect(refilled ? !symbol.is_answer() : rest == 0, 0)) {
      lane.refill(cursor);
      const Symbol found = decoder.code_[lane.state]->find(lane.ahead);
      symbol = found.bits ? found : Symbol{1, 1, 0};  // Like any DC symbol, it must not end a block that it starts.
      rest = symbol.skip(lane.ahead);
    }
    lane.state = decoder.base_[lane.state] + symbol.advance();
    reinterpret_cast<int16_t*>(lane.block)[decoder.place_[lane.state]] = symbol.value(lane.ahead);
    lane.ahead = rest;
    lane.block += decoder.stride_[lane.state];
    asm("" : "+r"(lane.state), "+r"(lane.block));  // Keeps the compiler from holding addresses for the next symbol.
  }
};

void Decoder::prepare(const Scan& scan, const BlockLayout& layout) {
  const TableCycle& cycle = scan.cycle;
  const Codes& codes = *scan.codes;
  for (int block = 0; block < cycle.size; ++block) {
    const auto [dc, ac] = cycle.blocks[block];
    dc_symbols_[dc].update(codes.dc[dc]);
    ac_symbols_[ac].update(codes.ac[ac]);
  }
  if (cycle_ == cycle && layout_ == layout) return;
  cycle_ = cycle;
  layout_ = layout;

  for (int state = 0; state < cycle.size * kArrivals; ++state) {
    const int reached = std::min(covered_at(state % kArrivals), 64), covered = reached % 64;
    const int block = (state / kArrivals + reached / 64) % cycle.size;
    const auto [dc, ac] = cycle.blocks[block];
    table_[state] = covered ? &ac_symbols_[ac] : &dc_symbols_[dc];
    code_[state] = covered ? &codes.ac[ac] : &codes.dc[dc];
    base_[state] = block * kArrivals + covered;
    place_[state] = layout[kZigzag.places[std::max(reached - 1, 0)]];
    stride_[state] = reached == 64 ? sizeof(Block) : 0;
  }
}

bool Decoder::decode(const Scan& scan, const Stream& stream, const std::vector<Run>& runs, BlockSink& sink,
                     Instructions instructions) {
  prepare(scan, sink.layout());
  const int most_mcus = kBatchBlocks / scan.block_count;
  const auto mcus_in = [&](const Batch& batch) { return std::min(batch.rest.columns.size, most_mcus); };
  Lane lanes[kLanes];
  Batch* batches[kLanes];
  for (int i = 0; i < kLanes; ++i) batches[i] = &batches_[i];

  // Moves what a lane took beyond its stop to the front of its batch.
  const auto resume = [&](int i) {
    char* const first = reinterpret_cast<char*>(batches[i]->blocks);
    const size_t size = mcus_in(*batches[i]) * scan.block_count * sizeof(Block);
    std::memmove(first, cursors_[i].stop, kSpareBlocks * sizeof(Block));
    std::memset(first + kSpareBlocks * sizeof(Block), 0, size);
    lanes[i].block = first + (lanes[i].block - cursors_[i].stop);
    cursors_[i].stop = first + size;
  };
  const auto start = [&](int i, const Run& run) {
    char* const empty = static_cast<char*>(std::memset(batches[i]->blocks, 0, kSpareBlocks * sizeof(Block)));
    batches[i]->rest = run;
    lanes[i] = {uint64_t{1} << run.start.position % 8, 0, empty};
    cursors_[i] = {stream.data() + run.start.position / 8, empty};
    resume(i);
  };
  // Lanes are held to the stream's end only between batches.
  constexpr size_t kSlack = 8 * kSymbolsInTurn;
  static_assert(kSlack + (kBatchBlocks + kSpareBlocks) * 64 * 4 + 16 <= Stream::kPadding);
  const uint8_t* const limit = stream.data() + stream.bits() / 8 + kSlack;

  int busy = 0;
  for (auto next = runs.begin(); next != runs.end() || busy > 0;) {
    for (; next != runs.end() && busy < kLanes; ++next, ++busy) {
      if (next->start.position > stream.bits()) return false;
      start(busy, *next);
    }
    advance_lanes<kLanes>(Turn{*this}, lanes, busy, instructions);
    for (int i = busy; i-- > 0;) {
      if (lanes[i].block < cursors_[i].stop) continue;
      if (cursors_[i].byte > limit) return false;
      Batch& batch = *batches[i];
      hand_over(scan, batch, mcus_in(batch), sink);
      if (batch.rest.columns.size > 0) {
        resume(i);
      } else {
        lanes[i] = lanes[--busy];
        cursors_[i] = cursors_[busy];
        std::swap(batches[i], batches[busy]);
      }
    }
  }
  return true;
}

void Decoder::hand_over(const Scan& scan, Batch& batch, int mcus, BlockSink& sink) {
  Run& rest = batch.rest;
  Block* block = batch.blocks;
  for (int mcu = 0; mcu < mcus; ++mcu) {
    for (int i = 0; i < scan.block_count; ++i, ++block) {
      uint16_t& dc = rest.start.dc[scan.component[i]];
      dc = static_cast<uint16_t>(dc + (*block)[0]);
      (*block)[0] = static_cast<int16_t>(dc);
    }
  }
  sink.take(rest.row, {rest.columns.start, mcus}, batch.blocks);
  rest.columns = {rest.columns.start + mcus, rest.columns.size - mcus};
}

}  // namespace feedline
