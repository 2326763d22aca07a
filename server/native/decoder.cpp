#include "decoder.h"

#include <cstring>

namespace feedline {

struct Decoder::Lane {
  const uint8_t* byte;
  uint64_t ahead;  // What is left of the 63 bits from `byte` on, and then a one, whose place tells how many are gone.
  size_t state;
  char* block;
  char* stop;

  FEEDLINE_INLINE void refill() {
    const size_t gone = static_cast<unsigned>(__builtin_ctzll(ahead));
    byte += gone / 8;
    ahead = (bits_at(byte, 0) | 1) << gone % 8;
  }
};

struct Decoder::Turn {
  const Decoder& decoder;

  // A lane may take two symbols beyond its stop, which both belong to the block there.
  template <class... Lanes>
  FEEDLINE_INLINE bool operator()(Lanes&... lanes) const {
    static_assert(3 * SymbolTable::kLongest <= 56);
    if (((lanes.block >= lanes.stop) || ...)) return false;
    (lanes.refill(), ...);
    (take_symbol(lanes), ...);
    (take_symbol(lanes), ...);
    (take_symbol(lanes), ...);
    return true;
  }

  FEEDLINE_INLINE void take_symbol(Lane& lane) const {
    const Symbol& entry = decoder.table_[lane.state]->find(lane.ahead);
    size_t advance = entry.advance;
    int16_t value;
    if (__builtin_expect(entry.bits != 0, 1)) {
      value = entry.value(lane.ahead);
      lane.ahead <<= entry.bits;
    } else {
      lane.refill();
      Symbol symbol = decoder.code_[lane.state]->find(lane.ahead);
      if (symbol.bits == 0) symbol = {1, 1, 0};  // Like any DC symbol, it must not end a block that it starts.
      advance = symbol.advance;
      value = symbol.value(lane.ahead);
      lane.ahead <<= symbol.bits;
      lane.refill();
    }
    lane.state = decoder.base_[lane.state] + advance;
    reinterpret_cast<int16_t*>(lane.block)[decoder.place_[lane.state]] = value;
    lane.block += decoder.stride_[lane.state];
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
    base_[state] = static_cast<uint16_t>(block * kArrivals + covered);
    place_[state] = layout[kZigzag.places[std::max(reached - 1, 0)]];
    stride_[state] = reached == 64 ? sizeof(Block) : 0;
  }
}

bool Decoder::decode(const Scan& scan, const Stream& stream, const std::vector<Run>& runs, BlockSink& sink,
                     Instructions instructions) {
  prepare(scan, sink.layout());
  const int most_mcus = kBatchBlocks / scan.block_count;
  const auto mcus_in = [&](const Batch& batch) { return std::min(batch.rest.columns.size, most_mcus); };
  // Moves what the lane took beyond its stop to the front of the batch.
  const auto resume = [&](Lane& lane, Batch& batch) {
    char* const first = reinterpret_cast<char*>(batch.blocks);
    const size_t size = mcus_in(batch) * scan.block_count * sizeof(Block);
    std::memcpy(first, lane.stop, sizeof(Block));
    std::memset(first + sizeof(Block), 0, size);
    lane.block = first + (lane.block - lane.stop);
    lane.stop = first + size;
  };
  const auto start = [&](Lane& lane, Batch& batch, const Run& run) {
    char* const empty = static_cast<char*>(std::memset(batch.blocks[1], 0, sizeof(Block)));
    batch.rest = run;
    lane = {stream.data() + run.start.position / 8, uint64_t{1} << run.start.position % 8, 0, empty, empty};
    resume(lane, batch);
  };
  // Lanes are held to the stream's end only between batches.
  constexpr size_t kSlack = 16;
  static_assert(kSlack + (kBatchBlocks + 1) * 64 * 4 + 16 <= Stream::kPadding);
  const uint8_t* const limit = stream.data() + stream.bits() / 8 + kSlack;

  Lane lanes[kLanes];
  Batch* batches[kLanes];
  for (int i = 0; i < kLanes; ++i) batches[i] = &batches_[i];
  int busy = 0;
  for (auto next = runs.begin(); next != runs.end() || busy > 0;) {
    for (; next != runs.end() && busy < kLanes; ++next, ++busy) {
      if (next->start.position > stream.bits()) return false;
      start(lanes[busy], *batches[busy], *next);
    }
    advance_lanes<kLanes>(Turn{*this}, lanes, busy, instructions);
    for (int i = busy; i-- > 0;) {
      if (lanes[i].block < lanes[i].stop) continue;
      if (lanes[i].byte > limit) return false;
      Batch& batch = *batches[i];
      hand_over(scan, batch, mcus_in(batch), sink);
      if (batch.rest.columns.size > 0) {
        resume(lanes[i], batch);
      } else {
        lanes[i] = lanes[--busy];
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
