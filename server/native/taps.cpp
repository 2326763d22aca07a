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

// Pillow's bilinear filter: a triangle that reaches one pixel to each side, of the input or of the output, whichever
// is wider. Positions are in 1 / (2 * to) of a full-size pixel, which makes them whole and equal on every machine.
class Triangle {
 public:
  // The window starts `phase` full-size pixels into input 0, and the filter sees every input that it touches.
  Triangle(int64_t from, int64_t to, int64_t reduction, int64_t phase)
      : from_(from),
        half_(to * reduction),
        start_(2 * to * phase),
        reach_(2 * std::max(from, half_)),
        inputs_((phase + from + reduction - 1) / reduction) {}

  int64_t widest() const { return reach_ / half_ + 1; }

  // The inputs whose weight is above zero.
  Range support(int64_t output) const {
    const int64_t low = centre(output) - reach_, high = centre(output) + reach_;
    return {low < 0 ? 0 : (low + half_) / (2 * half_), std::min(inputs_, (high - 1 + half_) / (2 * half_))};
  }

  int64_t weight(int64_t output, int64_t input) const {
    return reach_ - std::abs((2 * input + 1) * half_ - centre(output));
  }

 private:
  int64_t centre(int64_t output) const { return start_ + (2 * output + 1) * from_; }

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
  const Triangle filter(axis.window.size, axis.resized, input.reduction, phase);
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
      const int due = static_cast<int>(static_cast<double>(running) / static_cast<double>(total) * kWeightOne + 0.5);
      if (origin + j >= seen.begin) {
        taps.weights[int64_t{i} * taps.stride + (origin + j - first)] = static_cast<int16_t>(due - given);
      }
      given = due;
    }
  }
  return taps;
}

}  // namespace feedline
