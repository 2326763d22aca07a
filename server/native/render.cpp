#include "render.h"

#include <limits>

#include "jpeg.h"

namespace feedline {
namespace {

// A pass reads its input as strips of rows.
struct WholePicture {
  static constexpr int kStripRows = std::numeric_limits<int>::max();
  Picture picture;
  Picture operator()(Span rows) const { return picture.cut({rows, {0, picture.width}}); }
};

// Converted to RGB a strip at a time, so that the resize finds it in the cache.
struct DecodedRegion {
  static constexpr int kStripRows = 16;
  Jpeg& jpeg;
  Scratch& scratch;
  Picture operator()(Span rows) const { return jpeg.pixels(rows, scratch); }
};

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

// From the last pass back to the first, so that each makes only what the next one reads.
std::vector<Renderer::Stage> Renderer::plan(const Recipe& recipe, Grid rows, Grid columns) {
  const std::vector<Recipe::Pass>& passes = recipe.passes();
  std::vector<Stage> stages(passes.size());
  Region wanted{{0, recipe.out().height}, {0, recipe.out().width}};
  for (size_t i = passes.size(); i-- > 0;) {
    stages[i] = {plan_taps(passes[i].rows, i ? Grid{passes[i - 1].rows.kept.size} : rows, wanted.rows),
                 plan_taps(passes[i].columns, i ? Grid{passes[i - 1].columns.kept.size} : columns, wanted.columns)};
    wanted = stages[i].input();
  }
  return stages;
}

// Across and then down, rounded to bytes in between. The order is part of the golden pixels.
template <class Rows>
void Renderer::resize(const Stage& stage, Rows rows_of_input, Canvas out, const Resampler& resampler) {
  const auto& [rows, columns] = stage;
  const int height = rows.input.size;
  if (columns.copies_input()) return resampler.down(rows_of_input({0, height}), rows, out);
  const bool only_across = rows.copies_input();
  const Canvas half = only_across ? out : half_resized_.canvas(height, out.width);
  for (Span strip{0, 0}; strip.end() < height;) {
    strip = {strip.end(), std::min(Rows::kStripRows, height - strip.end())};
    resampler.across(rows_of_input(strip), columns, half.cut({strip, {0, half.width}}));
  }
  if (!only_across) resampler.down(finished(half), rows, out);
}

template <class Rows>
void Renderer::run(const std::vector<Stage>& stages, Rows rows_of_input, Canvas out, FastPaths fast) {
  const Resampler& resampler = resampler_for(fast.instructions());
  Picture previous{};
  for (size_t i = 0; i < stages.size(); ++i) {
    const Stage& stage = stages[i];
    const Canvas target =
        i + 1 == stages.size() ? out : between_passes_[i % 2].canvas(stage.rows.outputs(), stage.columns.outputs());
    if (i == 0) {
      resize(stage, rows_of_input, target, resampler);
    } else {
      resize(stage, WholePicture{previous}, target, resampler);
    }
    previous = finished(target);
  }
}

bool Renderer::render_jpeg(const JpegSource& source, const Recipe& recipe, FastPaths fast) {
  const TrimOnExit trim{*this};
  const auto& [file, orientation, reduction, seek_index] = source;
  entropy_.instructions = fast.instructions();
  Jpeg jpeg(file, reduction, fast.own_huffman ? &entropy_ : nullptr);
  const auto [rows, columns] = orientation.upright_grids(jpeg.height(), jpeg.width(), reduction);
  const std::vector<Stage> stages = plan(recipe, rows, columns);
  const Region region = orientation.stored_region(stages.front().input(), divide_up(jpeg.height(), reduction),
                                                  divide_up(jpeg.width(), reduction));
  const bool index_served = jpeg.decode(region, seek_index, decoded_);
  const DecodedRegion stored_rows{jpeg, coloured_};
  if (orientation.is_upright()) {
    run(stages, stored_rows, recipe.out(), fast);
  } else {
    const Picture upright = orientation.set_upright(stored_rows({0, region.rows.size}), upright_);
    run(stages, WholePicture{upright}, recipe.out(), fast);
  }
  return index_served;
}

void Renderer::render_pixels(Picture upright, const Recipe& recipe, FastPaths fast) {
  const TrimOnExit trim{*this};
  const std::vector<Stage> stages = plan(recipe, {upright.height}, {upright.width});
  run(stages, WholePicture{upright.cut(stages.front().input())}, recipe.out(), fast);
}

void Renderer::verify_jpeg(Bytes file) {
  const TrimOnExit trim{*this};
  Jpeg(file, 1, &entropy_).verify(decoded_);
}

std::vector<uint8_t> Renderer::index_jpeg(Bytes file) {
  const TrimOnExit trim{*this};
  return Jpeg(file, 1, &entropy_).index();
}

Renderer::TrimOnExit::~TrimOnExit() {
  renderer.entropy_.trim();
  renderer.decoded_.trim();
  renderer.coloured_.trim();
  renderer.upright_.trim();
  renderer.half_resized_.trim();
  for (Scratch& scratch : renderer.between_passes_) scratch.trim();
}

}  // namespace feedline
