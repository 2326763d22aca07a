// One axis of a pass: which input pixels each output pixel sums, and with what weights.
#pragma once

#include "basics.h"

namespace feedline {

constexpr int kWeightBits = 14;
constexpr int kWeightOne = 1 << kWeightBits;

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

struct Range {
  int64_t begin;
  int64_t end;
  bool empty() const { return begin >= end; }
};

// Pillow's filters. The bilinear one is a triangle that reaches one pixel to each side, of the input or of the output,
// whichever is wider, and the bicubic one reaches two. Nearest takes the input under the output's centre.
// Positions are in 1 / (2 * to) of a full-size pixel, which makes them whole and equal on every machine.
class Filter {
 public:
  // The window starts `phase` full-size pixels into input 0, and the filter sees every input that it touches.
  Filter(Interpolation interpolation, int64_t from, int64_t to, int64_t reduction, int64_t phase)
      : interpolation_(interpolation),
        from_(from),
        half_(to * reduction),
        start_(2 * to * phase),
        reach_((interpolation == Interpolation::kBicubic ? 4 : 2) * greater(from, half_)),
        inputs_((phase + from + reduction - 1) / reduction) {}

  int64_t widest() const { return reach_ / half_ + 1; }

  // The inputs within its reach. Neither end ever falls as the output rises.
  Range support(int64_t output) const {
    if (interpolation_ == Interpolation::kNearest) {
      const int64_t under = centre(output) / (2 * half_);
      return {under, under + 1};
    }
    const int64_t low = centre(output) - reach_, high = centre(output) + reach_;
    return {low < 0 ? 0 : (low + half_) / (2 * half_), lesser(inputs_, (high - 1 + half_) / (2 * half_))};
  }

  // Weights count only in proportion to each other, so any will do for nearest's single input.
  int64_t weight(int64_t output, int64_t input) const {
    const int64_t offset = (2 * input + 1) * half_ - centre(output), distance = greater(offset, -offset);
    return interpolation_ == Interpolation::kBicubic ? cubic(distance, reach_ / 2) : reach_ - distance;
  }

 private:
  int64_t centre(int64_t output) const { return start_ + (2 * output + 1) * from_; }

  // Keys' cubic with a = -1/2, at `distance` / `unit` from its centre. In integers, so that all machines agree on it.
  static int64_t cubic(int64_t distance, int64_t unit) {
    constexpr int64_t kOne = 1 << 16, kCoarser = 1 << 20;  // The latter leaves room for a sum of 2^26 weights.
    const int64_t x = distance * kOne / unit, rest = kOne - x, far = 2 * kOne - x;
    return (x < kOne ? rest * (2 * kOne * (kOne + x) - 3 * x * x) : rest * far * far) / kCoarser;
  }

  Interpolation interpolation_;
  int64_t from_, half_, start_, reach_, inputs_;  // `half_` is half an input pixel.
};

// Adds cutting, black borders and mirroring to a filter, so that the pixel loops know of none of them.
class Sampler {
 public:
  // The outputs are those in `wanted`, a part of the kept span counted from its start after mirroring.
  Sampler(const Axis& axis, Grid grid, Span wanted)
      : filter_(axis.interpolation, axis.window.size, axis.resized, grid.reduction, phase(axis, grid)),
        origin_((int64_t{axis.window.start} + grid.lead - phase(axis, grid)) / grid.reduction),
        first_(int64_t{axis.kept.start} + (axis.flip ? axis.kept.size - 1 - wanted.start : wanted.start)),
        direction_(axis.flip ? -1 : 1),
        outputs_(wanted.size),
        resized_(axis.resized),
        inputs_(grid.size) {}

  int outputs() const { return outputs_; }

  // No output's support is wider.
  int64_t widest() const { return filter_.widest(); }

  // The part of the input that is read. It is never empty, and never outside the input.
  Span input() const {
    const int64_t one = resized_index(0), other = resized_index(outputs_ - 1);
    const int64_t low = greater<int64_t>(lesser(one, other), 0);
    const int64_t high = lesser<int64_t>(greater(one, other), resized_ - 1);
    const Span read = low > high ? Span{} : visible({filter_.support(low).begin, filter_.support(high).end});
    return read.size ? read : Span{0, 1};
  }

  // Empty for an output that lies beyond the resized window.
  Range support(int output) const {
    const int64_t index = resized_index(output);
    return index < 0 || index >= resized_ ? Range{} : filter_.support(index);
  }

  // The inputs under a support. The rest of it falls on black.
  Span visible(Range support) const {
    const Range seen{greater<int64_t>(origin_ + support.begin, 0), lesser<int64_t>(origin_ + support.end, inputs_)};
    return seen.empty() ? Span{} : Span{static_cast<int>(seen.begin), static_cast<int>(seen.end - seen.begin)};
  }

  // Writes a weight for each visible input of the output's support. They sum to kWeightOne, less what falls on black.
  template <class Weights>
  void weigh(int output, Range support, Weights weights) const {
    const Span seen = visible(support);
    if (seen.size == 0) return;
    const int64_t index = resized_index(output);
    int64_t total = 0;
    for (int64_t j = support.begin; j < support.end; ++j) total += filter_.weight(index, j);

    // Rounding the running sum, not each weight, keeps a flat colour exact however many taps share it. Only the
    // division and the sum round, so a fused multiply-add gives the same result.
    int64_t running = 0;
    int given = 0;
    for (int64_t j = support.begin; origin_ + j < seen.end(); ++j) {
      running += filter_.weight(index, j);
      const double share = static_cast<double>(running) / static_cast<double>(total) * kWeightOne;
      const int due = static_cast<int>(share + (share < 0 ? -0.5 : 0.5));
      const int64_t tap = origin_ + j - seen.start;
      if (tap >= 0) weights[static_cast<int>(tap)] = static_cast<int16_t>(due - given);
      given = due;
    }
  }

 private:
  static int64_t phase(const Axis& axis, Grid grid) {
    return (int64_t{axis.window.start} + grid.lead) & (grid.reduction - 1);
  }
  int64_t resized_index(int output) const { return first_ + direction_ * output; }

  Filter filter_;
  int64_t origin_;  // The input that the filter counts from.
  int64_t first_;   // Where output 0 lies in the resized window.
  int direction_, outputs_, resized_, inputs_;
};

}  // namespace feedline
