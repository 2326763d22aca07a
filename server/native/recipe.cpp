#include "recipe.h"

#include <algorithm>

#include "taps.h"

namespace feedline {
namespace {

// Bounds the time and memory of planning. It takes a side of some 16 million pixels to get here.
constexpr int64_t kMaxWeights = int64_t{1} << 26;

Sampler sampler_of(const Axis& axis, Grid input, Span wanted) {
  const Sampler sampler(axis, input, wanted);
  if (sampler.widest() + kTapGroup > kMaxWeights / wanted.size) {
    throw BadSample("too_large", "a side of the picture is too long to resize");
  }
  return sampler;
}

}  // namespace

Recipe::Recipe(const int32_t* numbers, size_t count, Canvas out) : out_(out) {
  if (count == 0) throw std::invalid_argument("an image needs at least one pass");
  const auto axis = [](const int32_t* n, int32_t interpolation) {
    if (n[2] < 1 || n[4] < 1 || n[8] < 1) throw std::invalid_argument("every size in a pass must be at least 1");
    if (n[10] != 0 && n[10] != 1) throw std::invalid_argument("a flip must be 0 or 1");
    if (interpolation < 0 || interpolation > 2) throw std::invalid_argument("an interpolation must be 0, 1 or 2");
    return Axis{{n[0], n[2]}, n[4], {n[6], n[8]}, n[10] == 1, static_cast<Interpolation>(interpolation)};
  };
  // Every pair of numbers is (vertical, horizontal).
  for (size_t i = 0; i < count; ++i, numbers += kPassWidth) {
    passes_.push_back({axis(numbers, numbers[12]), axis(numbers + 1, numbers[12])});
  }
  if (passes_.back().rows.kept.size != out.height || passes_.back().columns.kept.size != out.width) {
    throw std::invalid_argument("an output must have the size that its last pass keeps");
  }
}

void Recipe::check_reduction(int reduction) const {
  if (reduction == 1) return;
  const auto fits = [&](const Axis& axis) { return axis.window.size / reduction >= axis.resized; };
  if ((reduction != 2 && reduction != 4 && reduction != 8) || !fits(passes_[0].rows) || !fits(passes_[0].columns)) {
    throw std::invalid_argument("a reduction must be 1, 2, 4 or 8, and no more than the first pass shrinks by");
  }
}

std::vector<Pass> Recipe::plan(Grid rows, Grid columns) const {
  std::vector<Pass> planned;
  Region wanted{{0, out_.height}, {0, out_.width}};
  for (size_t i = passes_.size(); i-- > 0;) {
    planned.push_back(
        {sampler_of(passes_[i].rows, i ? Grid{passes_[i - 1].rows.kept.size} : rows, wanted.rows),
         sampler_of(passes_[i].columns, i ? Grid{passes_[i - 1].columns.kept.size} : columns, wanted.columns)});
    wanted = planned.back().input();
  }
  std::reverse(planned.begin(), planned.end());
  return planned;
}

JpegPlan Recipe::plan(const JpegSource& source, int stored_height, int stored_width) const {
  const auto [rows, columns] = source.orientation.upright_grids(stored_height, stored_width, source.reduction);
  std::vector<Pass> passes = plan(rows, columns);
  const Region region = source.orientation.stored_region(
      passes.front().input(), divide_up(stored_height, source.reduction), divide_up(stored_width, source.reduction));
  return {std::move(passes), region};
}

}  // namespace feedline
