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
// is wider. Positions are in 1 / (2 * to) of an input pixel, which makes them whole and equal on every machine.
class Triangle {
 public:
  Triangle(int64_t from, int64_t to) : from_(from), to_(to), reach_(2 * std::max(from, to)) {}

  int64_t widest() const { return reach_ / to_ + 1; }

  // The inputs whose weight is above zero.
  Range support(int64_t output) const {
    const int64_t low = centre(output) - reach_, high = centre(output) + reach_;
    return {low < 0 ? 0 : (low + to_) / (2 * to_), std::min(from_, (high - 1 + to_) / (2 * to_))};
  }

  int64_t weight(int64_t output, int64_t input) const {
    return reach_ - std::abs((2 * input + 1) * to_ - centre(output));
  }

 private:
  int64_t centre(int64_t output) const { return (2 * output + 1) * from_; }

  int64_t from_, to_, reach_;
};

}  // namespace

bool Taps::copies_input() const {
  if (count != 1 || input.size != outputs()) return false;
  for (int i = 0; i < outputs(); ++i) {
    if (first[i] != i || *weights_of(i) != kWeightOne) return false;
  }
  return true;
}

Taps plan_taps(const Axis& axis, int input_size, Span wanted) {
  const Triangle filter(axis.window.size, axis.resized);
  if (filter.widest() + kTapGroup > kMaxWeights / wanted.size) {
    throw BadSample("too_large", "a side of the picture is too long to resize");
  }
  const int64_t origin = axis.window.start;
  const auto resized_index = [&](int i) {
    const int64_t index = wanted.start + i;
    return axis.kept.start + (axis.flip ? axis.kept.size - 1 - index : index);
  };
  // The input pixels under an output. None where it is black.
  const auto visible = [&](int64_t output) {
    if (output < 0 || output >= axis.resized) return Range{0, 0};
    const Range support = filter.support(output);
    return Range{std::max<int64_t>(origin + support.begin, 0), std::min<int64_t>(origin + support.end, input_size)};
  };

  Range read{input_size, 0};
  int64_t count = 1;
  for (int i = 0; i < wanted.size; ++i) {
    const Range seen = visible(resized_index(i));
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
    const Range seen = visible(output);
    if (seen.empty()) continue;
    const int64_t first = std::min(seen.begin, read.end - count);
    taps.first[i] = static_cast<int>(first - read.begin);

    const Range support = filter.support(output);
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
