// One axis of a pass, reduced to a weighted sum of input pixels for each output pixel.
#pragma once

#include <vector>

#include "picture.h"

namespace feedline {

constexpr int kWeightBits = 14;
constexpr int kWeightOne = 1 << kWeightBits;
constexpr int kTapGroup = 4;

enum class Interpolation { kBilinear, kNearest, kBicubic };

// What a pass does along one axis; see kernels/interface.py. Both cuts may reach beyond their input.
struct Axis {
  Span window;
  int resized;
  Span kept;
  bool flip;
  Interpolation interpolation;
};

// One axis of a pass's input. A pass speaks of full-size pixels, also where a JPEG is decoded smaller.
struct Grid {
  int size;           // In the input's own pixels.
  int reduction = 1;  // Full-size pixels in each of them.
  int lead = 0;       // Full-size pixels by which the first of them starts before the picture.
};

// Cutting, black borders and mirroring all end up in these numbers, so the pixel loops know of none of them.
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

// The taps of the outputs in `wanted`, a part of the kept span counted from its start after mirroring.
Taps plan_taps(const Axis& axis, Grid input, Span wanted);

}  // namespace feedline
