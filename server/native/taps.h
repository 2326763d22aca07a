// All the weights of a `Sampler`, laid out for the CPU's pixel loops.
#pragma once

#include <vector>

#include "device/sampler.h"
#include "picture.h"

namespace feedline {

constexpr int kTapGroup = 4;

struct Taps {
  Span input;                    // The part of the input that is read. Never empty, never outside the input.
  int count;                     // Output i sums `count` pixels from first[i] on, all of them within `input`.
  int stride;                    // `count`, filled up to a multiple of kTapGroup with zero weights.
  std::vector<int> first;        // Counted from input.start.
  std::vector<int16_t> weights;  // An output's sum is kWeightOne, less what falls on black.

  int outputs() const { return static_cast<int>(first.size()); }
  const int16_t* weights_of(int output) const { return weights.data() + ptrdiff_t{output} * stride; }
  bool copies_input() const;
};

Taps plan_taps(const Sampler& sampler);

}  // namespace feedline
