#include "taps.h"

#include <algorithm>
#include <cstdlib>

namespace feedline {
namespace {

// Bounds the time and memory of planning. It takes a side of some 16 million pixels to get here.
constexpr int64_t kMaxWeights = int64_t{1} << 26;

struct Range {
  int64_t begin;
  int64_t end;
  bool empty() const { return begin >= end; }
};

// Keys' cubic with a = -1/2, at `distance` / `unit` from its centre. In integers, so that all machines round it alike.
int64_t cubic(int64_t distance, int64_t unit) {
  constexpr int64_t kOne = 1 << 16, kCoarser = 1 << 20;  // The latter leaves room for a sum of kMaxWeights.
  const int64_t x = distance * kOne / unit, rest = kOne - x, far = 2 * kOne - x;
  return (x < kOne ? rest * (2 * kOne * (kOne + x) - 3 * x * x) : rest * far * far) / kCoarser;
}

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
        reach_((interpolation == Interpolation::kBicubic ? 4 : 2) * std::max(from, half_)),
        inputs_((phase + from + reduction - 1) / reduction) {}

  int64_t widest() const { return reach_ / half_ + 1; }

  // The inputs within its reach.
  Range support(int64_t output) const {
    if (interpolation_ == Interpolation::kNearest) {
      const int64_t under = centre(output) / (2 * half_);
      return {under, under + 1};
    }
    const int64_t low = centre(output) - reach_, high = centre(output) + reach_;
    return {low < 0 ? 0 : (low + half_) / (2 * half_), std::min(inputs_, (high - 1 + half_) / (2 * half_))};
  }

  // Weights count only in proportion to each other, so any will do for nearest's single input.
  int64_t weight(int64_t output, int64_t input) const {
    const int64_t distance = std::abs((2 * input + 1) * half_ - centre(output));
    return interpolation_ == Interpolation::kBicubic ? cubic(distance, reach_ / 2) : reach_ - distance;
  }

 private:
  int64_t centre(int64_t output) const { return start_ + (2 * output + 1) * from_; }

  Interpolation interpolation_;
  int64_t from_, half_, start_, reach_, inputs_;  // `half_` is half an input pixel.
};

}  // namespace

bool Taps::copies_input() const {
  if (count != 1 || input.size != outputs()) return false;
  for (int i = 0; i < outputs(); ++i) {
    if (first[i] != i || *weights_of(i) != kWeightOne) return false;
  }
  return true;
}

Taps plan_taps(const Axis& axis, Grid input, Span wanted) {
  const int64_t start = int64_t{axis.window.start} + input.lead, phase = start & (input.reduction - 1);
  const int64_t origin = (start - phase) / input.reduction, input_size = input.size;
  const Filter filter(axis.interpolation, axis.window.size, axis.resized, input.reduction, phase);
  if (filter.widest() + kTapGroup > kMaxWeights / wanted.size) {
    throw BadSample("too_large", "a side of the picture is too long to resize");
  }
  const auto resized_index = [&](int i) {
    const int64_t index = wanted.start + i;
    return axis.kept.start + (axis.flip ? axis.kept.size - 1 - index : index);
  };
  // The part of a support that lies within the input.
  const auto visible = [&](Range support) {
    return Range{std::max<int64_t>(origin + support.begin, 0), std::min<int64_t>(origin + support.end, input_size)};
  };

  std::vector<Range> supports(wanted.size);  // Empty where an output is black.
  Range read{input_size, 0};
  int64_t count = 1;
  for (int i = 0; i < wanted.size; ++i) {
    const int64_t output = resized_index(i);
    if (output < 0 || output >= axis.resized) continue;
    const Range seen = visible(supports[i] = filter.support(output));
    if (seen.empty()) continue;
    read = {std::min(read.begin, seen.begin), std::max(read.end, seen.end)};
    count = std::max(count, seen.end - seen.begin);
  }
  if (read.empty()) read = {0, 1};

  Taps taps;
  taps.input = {static_cast<int>(read.begin), static_cast<int>(read.end - read.begin)};
  taps.count = static_cast<int>(count);
  taps.stride = (taps.count + kTapGroup - 1) / kTapGroup * kTapGroup;
  taps.first.resize(wanted.size);
  taps.weights.resize(static_cast<size_t>(wanted.size) * taps.stride);

  for (int i = 0; i < wanted.size; ++i) {
    const int64_t output = resized_index(i);
    const Range support = supports[i], seen = visible(support);
    if (seen.empty()) continue;
    const int64_t first = std::min(seen.begin, read.end - count);
    taps.first[i] = static_cast<int>(first - read.begin);

    int64_t total = 0;
    for (int64_t j = support.begin; j < support.end; ++j) total += filter.weight(output, j);

    // Rounding the running sum, not each weight, keeps a flat colour exact however many taps share it.
    int64_t running = 0;
    int given = 0;
    for (int64_t j = support.begin; origin + j < seen.end; ++j) {
      running += filter.weight(output, j);
      const double share = static_cast<double>(running) / static_cast<double>(total) * kWeightOne;
      const int due = static_cast<int>(share + (share < 0 ? -0.5 : 0.5));
      if (origin + j >= seen.begin) {
        taps.weights[int64_t{i} * taps.stride + (origin + j - first)] = static_cast<int16_t>(due - given);
      }
      given = due;
    }
  }
  return taps;
}

}  // namespace feedline
