#include "walker.h"

#include "lanes.h"

namespace feedline {
namespace {

// Set in the end of a block that cannot be read. That is no fault yet if the walk began at a guess.
constexpr uint32_t kUnreadable = uint32_t{1} << 31;

// Much more than a guess takes to fall into step.
constexpr uint32_t kLeastBitsInPart = 4096;

constexpr Leap kNoLeaps[2] = {};

// As many as one read of the stream is sure to hold the codes of.
constexpr int kLeapsInRead = 1 + (57 - LeapTable::kBits) / kLongestLeap;

}  // namespace

struct Walker::Lane {
  size_t position;
  size_t state;
  uint32_t* end;  // Of the block that it is in.
  size_t limit;
  uint32_t* stop;
  uint64_t ahead = 0;

  void read(const uint8_t* stream) { ahead = bits_at(stream, position); }
  bool has_room(int leaps) const { return position <= limit && stop - end >= leaps; }
  bool goes_on() const { return has_room(1); }
};

template <int kLeaps>
struct Walker::Turn {
  const Walker& walker;
  const uint8_t* stream;

  template <class... Lanes>
  FEEDLINE_INLINE bool operator()(Lanes&... lanes) const {
    (lanes.read(stream), ...);
#pragma GCC unroll 4
    for (int i = 0; i < kLeaps; ++i) (take_leap(lanes), ...);
    return (lanes.has_room(kLeaps) && ...);
  }

  FEEDLINE_INLINE void take_leap(Lane& lane) const {
    const size_t leap = walker.table_[lane.state][lane.ahead >> walker.shift_[lane.state]];
    if (__builtin_expect(leap != 0, 1)) {
      take(lane, leap & 0xFF, leap >> 8);
      lane.ahead <<= leap & 63;
    } else {
      take_rare_symbol(lane);
      lane.read(stream);
    }
  }

  FEEDLINE_INLINE void take_rare_symbol(Lane& lane) const {
    const Code* code = walker.code_[lane.state];
    const Symbol symbol = code ? code->find(bits_at(stream, lane.position)) : Symbol{};
    if (symbol.bits != 0) return take(lane, symbol.bits, symbol.advance);
    *lane.end++ = static_cast<uint32_t>(lane.position++) | kUnreadable;
    lane.state = walker.base_[lane.state] / kArrivals * kArrivals + kEndOfBlock;
  }

  FEEDLINE_INLINE void take(Lane& lane, size_t bits, size_t advance) const {
    lane.position += bits;
    lane.state = walker.base_[lane.state] + advance;
    *lane.end = static_cast<uint32_t>(lane.position);
    lane.end += walker.ends_block_[lane.state];
  }
};

void Walker::walk(const Scan& scan, const Stream& stream, Instructions instructions) {
  scan_ = &scan;
  stream_ = &stream;
  instructions_ = instructions;
  marked_ = 0;
  mark_ = {};
  prepare();

  const int wanted = (scan.mcus() - 1) / scan.restart_interval + 1;
  const int intervals = std::min(wanted, static_cast<int>(stream.markers().size()));
  if (wanted > 1) {
    walk_intervals(intervals);
  } else {
    walk_parts(std::clamp<int>(stream.markers()[0] / kLeastBitsInPart, 1, kLanes));
  }
  check(intervals);
  if (intervals < wanted) {
    throw BadSample("truncated", "a piece of the JPEG is missing: a restart marker is not where it should be");
  }
}

void Walker::prepare() {
  const TableCycle& cycle = scan_->cycle;
  const Codes& codes = *scan_->codes;
  for (int block = 0; block < cycle.size; ++block) {
    const auto [dc, ac] = cycle.blocks[block];
    dc_steps_[dc].update(codes.dc[dc]);
    dc_symbols_[dc].update(codes.dc[dc]);
    ac_steps_[ac].update(codes.ac[ac]);
    ac_leaps_[ac].update(codes.ac[ac]);
  }
  if (std::exchange(cycle_, cycle) == cycle) return;

  for (int state = 0; state < cycle.size * kArrivals; ++state) {
    const int arrival = state % kArrivals;
    const bool ends = covered_at(arrival) >= 64 && !overruns(arrival);
    const int block = (state / kArrivals + ends) % cycle.size, covered = ends ? 0 : covered_at(arrival);
    const auto [dc, ac] = cycle.blocks[block];
    const auto look_in = [&](const Leap* table, int bits, const Code* code) {
      table_[state] = table;
      shift_[state] = static_cast<uint8_t>(64 - bits);
      code_[state] = code;
    };
    ends_block_[state] = ends;
    base_[state] = static_cast<uint16_t>(block * kArrivals + covered);
    if (overruns(arrival)) {
      look_in(kNoLeaps, 1, nullptr);
    } else if (covered == 0) {
      look_in(dc_steps_[dc].entries(), StepTable::kBits, &codes.dc[dc]);
    } else if (covered + LeapTable::kReach < 64) {
      look_in(ac_leaps_[ac].entries(), LeapTable::kBits, &codes.ac[ac]);
    } else {
      look_in(ac_steps_[ac].entries(), StepTable::kBits, &codes.ac[ac]);
    }
  }
}

// Until one of the lanes, which all go on, no longer does.
void Walker::advance(Lane* lanes, int count) const {
  const auto near_its_stop = [&] {
    return std::find_if(lanes, lanes + count, [](const Lane& lane) { return !lane.has_room(kLeapsInRead); });
  };
  if (near_its_stop() == lanes + count) {
    advance_lanes<kLanes>(Turn<kLeapsInRead>{*this, stream_->data()}, lanes, count, instructions_);
  }
  if (Lane* lane = near_its_stop(); lane->goes_on()) {
    advance_lanes<1>(Turn<1>{*this, stream_->data()}, lane, 1, instructions_);
  }
}

// A lane that ran out of bits leaves its position as the end of the block that it was in, for `check` to find.
void Walker::finish(Lane& lane) const {
  if (lane.goes_on()) advance(&lane, 1);
  if (lane.end < lane.stop) *lane.end = static_cast<uint32_t>(lane.position);
}

void Walker::walk_intervals(int count) {
  const size_t blocks = scan_->block_count;
  ends_ = scratch_.items<uint32_t>(scan_->mcus() * blocks);
  Lane lanes[kLanes];
  for (int next = 0, busy = 0; next < count || busy > 0;) {
    for (; next < count && busy < kLanes; ++next) {
      const int first = next * scan_->restart_interval;
      lanes[busy++] = {start_of_interval(next), 0, ends_ + first * blocks, stream_->markers()[next],
                       ends_ + scan_->end_of_interval(first) * blocks};
    }
    advance(lanes, busy);
    for (int i = busy; i-- > 0;) {
      if (lanes[i].goes_on()) continue;
      finish(lanes[i]);
      lanes[i] = lanes[--busy];
    }
  }
}

void Walker::walk_parts(int count) {
  const size_t blocks = size_t{1} * scan_->mcus() * scan_->block_count, bits = stream_->markers()[0];
  const size_t room = blocks / 2;  // For a guess. One that fills it leaves the rest of its part to the true walk.
  ends_ = scratch_.items<uint32_t>(blocks + (count - 1) * room);
  const auto ends_of = [&](int part) { return part ? ends_ + blocks + (part - 1) * room : ends_; };
  if (room == 0) count = 1;

  Lane lanes[kLanes], parts[kLanes];
  int part_in[kLanes];
  for (int i = 0; i < count; ++i) {
    lanes[i] = {bits * i / count, 0, ends_of(i), bits * (i + 1) / count, ends_of(i + 1)};
    part_in[i] = i;
  }
  for (int busy = count; busy > 0;) {
    advance(lanes, busy);
    for (int i = busy; i-- > 0;) {
      if (lanes[i].goes_on()) continue;
      parts[part_in[i]] = lanes[i];
      lanes[i] = lanes[--busy];
      part_in[i] = part_in[busy];
    }
  }

  parts[0].limit = bits;
  for (int i = 1; i < count; ++i) join(parts[0], parts[i], ends_of(i));
  finish(parts[0]);
}

// Walks `truth` on until it ends a cycle of blocks just where `guess` did. From there on the two are the same walk.
void Walker::join(Lane& truth, const Lane& guess, const uint32_t* guessed) const {
  const ptrdiff_t cycle = cycle_.size, count = guess.end - guessed;
  uint32_t* const stop = truth.stop;
  for (ptrdiff_t met = cycle; met <= count && truth.goes_on();) {
    truth.stop = truth.end + cycle - (truth.end - ends_) % cycle;
    advance(&truth, 1);
    truth.stop = stop;
    if (!truth.goes_on()) return;
    while (met <= count && (guessed[met - 1] & ~kUnreadable) < truth.position) met += cycle;
    if (met <= count && guessed[met - 1] == truth.position) {
      truth.end = std::copy_n(guessed + met, std::min(count - met, stop - truth.end), truth.end);
      truth.position = guess.position;
      truth.state = guess.state;
      return;
    }
  }
}

void Walker::check(int intervals) const {
  const size_t blocks = scan_->block_count;
  for (int interval = 0; interval < intervals; ++interval) {
    const int first = interval * scan_->restart_interval;
    const uint32_t limit = stream_->markers()[interval];
    const uint32_t *begin = ends_ + first * blocks, *end = ends_ + scan_->end_of_interval(first) * blocks;
    const uint32_t* fault = std::find_if(begin, end, [&](uint32_t position) { return position > limit; });
    if (fault == end) continue;
    if ((*fault & ~kUnreadable) > limit) throw BadSample("truncated", kEndsEarly);
    throw BadSample("corrupt", "the JPEG's compressed data is damaged");
  }
}

// A block starts with the difference of its DC value from the one before. With the starts known, no read waits for
// another.
Mark Walker::mark(int mcu) {
  const Scan& scan = *scan_;
  const int interval = scan.interval_of(mcu), first = interval * scan.restart_interval;
  if (marked_ <= first) {
    marked_ = first;
    mark_ = {};
  }
  const uint32_t* ends = ends_ + size_t{1} * marked_ * scan.block_count;
  uint32_t position = marked_ == first ? start_of_interval(interval) : ends[-1];
  const uint8_t* const stream = stream_->data();
  const int blocks = scan.block_count;
  uint64_t sums[kMaxComponents] = {};
  for (; marked_ < mcu; ++marked_, ends += blocks) {
    for (int block = 0; block < blocks; position = ends[block++]) {
      const int table = scan.cycle.blocks[block].dc;
      const uint64_t ahead = bits_at(stream, position);
      PackedSymbol symbol = dc_symbols_[table].find(ahead);
      if (__builtin_expect(!symbol.is_answer(), 0)) symbol = scan.codes->dc[table].find(ahead);
      sums[scan.component[block]] += symbol.value(ahead);
    }
  }
  for (int i = 0; i < kMaxComponents; ++i) mark_.dc[i] = static_cast<uint16_t>(mark_.dc[i] + sums[i]);
  mark_.position = position;
  return mark_;
}

}  // namespace feedline
