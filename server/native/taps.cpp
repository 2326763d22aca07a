#include "taps.h"

#include <algorithm>

namespace feedline {

bool Taps::copies_input() const {
  if (count != 1 || input.size != outputs()) return false;
  for (int i = 0; i < outputs(); ++i) {
    if (first[i] != i || *weights_of(i) != kWeightOne) return false;
  }
  return true;
}

Taps plan_taps(const Sampler& sampler) {
  const int outputs = sampler.outputs();
  Taps taps{sampler.input(), 1, 0, std::vector<int>(outputs), {}};
  std::vector<Range> supports(outputs);
  for (int i = 0; i < outputs; ++i) {
    supports[i] = sampler.support(i);
    taps.count = std::max(taps.count, sampler.visible(supports[i]).size);
  }
  taps.stride = divide_up(taps.count, kTapGroup) * kTapGroup;
  taps.weights.resize(static_cast<size_t>(outputs) * taps.stride);

  for (int i = 0; i < outputs; ++i) {
    const Span seen = sampler.visible(supports[i]);
    if (seen.size == 0) continue;
    const int first = std::min(seen.start, taps.input.end() - taps.count);
    taps.first[i] = first - taps.input.start;
    sampler.weigh(i, supports[i], &taps.weights[static_cast<size_t>(i) * taps.stride + (seen.start - first)]);
  }
  return taps;
}

}  // namespace feedline
