// Follows several places of a Huffman stream at once.
//
// Each symbol waits for the length of the one before, which leaves a processor idle most of the time. Taking one step in
// each of several lanes in turn fills that time. It only pays if steps do not branch, not even at the end of a block.
#pragma once

#include <cstddef>
#include <utility>

#include "processor.h"

namespace feedline {

constexpr int kLanes = 4;

namespace lanes_detail {

template <class Step, class Lane, size_t... kIndex>
FEEDLINE_INLINE void take_turns(Step step, Lane* lanes, std::index_sequence<kIndex...>) {
  Lane in_registers[] = {lanes[kIndex]...};
  while (__builtin_expect((step(in_registers[kIndex]) && ...), 1)) {
  }
  ((lanes[kIndex] = in_registers[kIndex]), ...);
}

template <int kCount, class Step, class Lane>
__attribute__((noinline)) void portable(Step step, Lane* lanes) {
  take_turns(step, lanes, std::make_index_sequence<kCount>());
}

template <int kCount, class Step, class Lane>
FEEDLINE_AVX2 __attribute__((noinline)) void extended(Step step, Lane* lanes) {
  take_turns(step, lanes, std::make_index_sequence<kCount>());
}

}  // namespace lanes_detail

// Calls `step` on the first `count` lanes in turn, until it returns false for one.
template <int kMost = kLanes, class Step, class Lane>
void advance_lanes(Step step, Lane* lanes, int count, Instructions instructions) {
  if constexpr (kMost > 1) {
    if (count < kMost) return advance_lanes<kMost - 1>(step, lanes, count, instructions);
  }
  if (instructions == Instructions::kAvx2) return lanes_detail::extended<kMost>(step, lanes);
  lanes_detail::portable<kMost>(step, lanes);
}

}  // namespace feedline
