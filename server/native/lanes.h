// Follows several places of a Huffman stream at once.
//
// Each symbol waits for the length of the one before, which leaves a processor idle most of the time. A step in each of
// several lanes in turn fills that time. It only pays if steps do not branch, not even at the end of a block.
#pragma once

#include <cstddef>
#include <utility>

#include "processor.h"

namespace feedline {

namespace lanes_detail {

template <class Turn, class Lane, size_t... kIndex>
FEEDLINE_INLINE void take_turns(Turn turn, Lane* lanes, std::index_sequence<kIndex...>) {
  Lane in_registers[] = {lanes[kIndex]...};
  while (__builtin_expect(turn(in_registers[kIndex]...), 1)) {
  }
  ((lanes[kIndex] = in_registers[kIndex]), ...);
}

template <int kCount, class Turn, class Lane>
__attribute__((noinline)) void portable(Turn turn, Lane* lanes) {
  take_turns(turn, lanes, std::make_index_sequence<kCount>());
}

template <int kCount, class Turn, class Lane>
FEEDLINE_AVX2 __attribute__((noinline)) void extended(Turn turn, Lane* lanes) {
  take_turns(turn, lanes, std::make_index_sequence<kCount>());
}

}  // namespace lanes_detail

// Calls `turn` with the first `count` lanes, again and again until it returns false.
template <int kMost, class Turn, class Lane>
void advance_lanes(Turn turn, Lane* lanes, int count, Instructions instructions) {
  if constexpr (kMost > 1) {
    if (count < kMost) return advance_lanes<kMost - 1>(turn, lanes, count, instructions);
  }
  if (includes_avx2(instructions)) return lanes_detail::extended<kMost>(turn, lanes);
  lanes_detail::portable<kMost>(turn, lanes);
}

}  // namespace feedline
