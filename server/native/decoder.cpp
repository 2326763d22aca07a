#include "decoder.h"

#include <cstring>

namespace feedline {
namespace {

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

}  // namespace

struct Decoder::Lane {
  size_t position;
  size_t state;
  int16_t* block;
  int16_t* stop;
};

struct Decoder::Step {
  const Decoder& decoder;
  const uint8_t* stream;
  size_t limit;

  // Two symbols from one read: the first has at most 31 bits, and a table's symbols have at most 25.
  FEEDLINE_INLINE bool operator()(Lane& lane) const {
    uint64_t ahead = bits_at(stream, lane.position);
    return take_symbol(lane, ahead) && take_symbol(lane, ahead) && lane.position <= limit;
  }

  FEEDLINE_INLINE bool take_symbol(Lane& lane, uint64_t& ahead) const {
    const Symbol& entry = decoder.table_[lane.state]->find(ahead);
    size_t bits = entry.bits, advance = entry.advance, bias = entry.bias;
    if (__builtin_expect(bits == 0, 0)) {
      ahead = bits_at(stream, lane.position);
      Symbol symbol = decoder.code_[lane.state]->find(ahead);
      if (symbol.bits == 0) symbol = {1, kEndOfBlock, 0};
      bits = symbol.bits, advance = symbol.advance, bias = symbol.bias;
    }
    lane.state = decoder.base_[lane.state] + advance;
    lane.position += bits;
    lane.block[decoder.place_[lane.state]] = static_cast<int16_t>((ahead >> (-bits & 63)) + bias);
    lane.block += decoder.stride_[lane.state];
    ahead <<= bits;
    return __builtin_expect(lane.block != lane.stop, 1);
  }
};

void Decoder::prepare(const Scan& scan) {
  const TableCycle& cycle = scan.cycle;
  const Codes& codes = *scan.codes;
  for (int block = 0; block < cycle.size; ++block) {
    const auto [dc, ac] = cycle.blocks[block];
    dc_symbols_[dc].update(codes.dc[dc]);
    ac_symbols_[ac].update(codes.ac[ac]);
  }
  if (std::exchange(cycle_, cycle) == cycle) return;

  for (int state = 0; state < cycle.size * kArrivals; ++state) {
    const int reached = std::min(covered_at(state % kArrivals), 64), covered = reached % 64;
    const int block = (state / kArrivals + reached / 64) % cycle.size;
    const auto [dc, ac] = cycle.blocks[block];
    table_[state] = covered ? &ac_symbols_[ac] : &dc_symbols_[dc];
    code_[state] = covered ? &codes.ac[ac] : &codes.dc[dc];
    base_[state] = static_cast<uint16_t>(block * kArrivals + covered);
    place_[state] = kZigzag[std::max(reached - 1, 0)];
    stride_[state] = static_cast<uint8_t>(reached - covered);
  }
}

bool Decoder::decode(const Scan& scan, const Stream& stream, const std::vector<Run>& runs, BlockSink& sink,
                     Instructions instructions) {
  prepare(scan);
  const int most_mcus = kBatchBlocks / scan.block_count;
  const auto mcus_in = [&](const Batch& batch) { return std::min(batch.rest.columns.size, most_mcus); };
  const auto start = [&](Batch& batch) {
    const int blocks = mcus_in(batch) * scan.block_count;
    std::memset(batch.blocks, 0, blocks * sizeof(Block));
    int16_t* const first = reinterpret_cast<int16_t*>(batch.blocks);
    return Lane{batch.rest.start.position, 0, first, first + blocks * 64};
  };

  Lane lanes[kLanes];
  Batch* batches[kLanes];
  for (int i = 0; i < kLanes; ++i) batches[i] = &batches_[i];
  int busy = 0;
  for (auto next = runs.begin(); next != runs.end() || busy > 0;) {
    for (; next != runs.end() && busy < kLanes; ++next, ++busy) {
      if (next->start.position > stream.bits()) return false;
      batches[busy]->rest = *next;
      lanes[busy] = start(*batches[busy]);
    }
    advance_lanes(Step{*this, stream.data(), stream.bits()}, lanes, busy, instructions);
    for (int i = busy; i-- > 0;) {
      if (lanes[i].position > stream.bits()) return false;
      if (lanes[i].block != lanes[i].stop) continue;
      Batch& batch = *batches[i];
      hand_over(scan, batch, mcus_in(batch), sink);
      if (batch.rest.columns.size > 0) {
        batch.rest.start.position = static_cast<uint32_t>(lanes[i].position);
        lanes[i] = start(batch);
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
