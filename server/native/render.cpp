#include "render.h"

#include "jpeg.h"

namespace feedline {

Recipe::Recipe(const int32_t* numbers, size_t count, Canvas out) : out_(out) {
  if (count == 0) throw std::invalid_argument("an image needs at least one pass");
  const auto axis = [](const int32_t* n) {
    if (n[2] < 1 || n[4] < 1 || n[8] < 1) throw std::invalid_argument("every size in a pass must be at least 1");
    if (n[10] != 0 && n[10] != 1) throw std::invalid_argument("a flip must be 0 or 1");
    return Axis{{n[0], n[2]}, n[4], {n[6], n[8]}, n[10] == 1};
  };
  // Every pair of numbers is (vertical, horizontal).
  for (size_t i = 0; i < count; ++i, numbers += kPassWidth) passes_.push_back({axis(numbers), axis(numbers + 1)});
  if (passes_.back().rows.kept.size != out.height || passes_.back().columns.kept.size != out.width) {
    throw std::invalid_argument("an output must have the size that its last pass keeps");
  }
}

// From the last pass back to the first, so that each makes only what the next one reads.
std::vector<Renderer::Stage> Renderer::plan(const Recipe& recipe, int height, int width) {
  const std::vector<Recipe::Pass>& passes = recipe.passes();
  std::vector<Stage> stages(passes.size());
  Region wanted{{0, recipe.out().height}, {0, recipe.out().width}};
  for (size_t i = passes.size(); i-- > 0;) {
    stages[i] = {plan_taps(passes[i].rows, i ? passes[i - 1].rows.kept.size : height, wanted.rows),
                 plan_taps(passes[i].columns, i ? passes[i - 1].columns.kept.size : width, wanted.columns)};
    wanted = stages[i].input();
  }
  return stages;
}

// Across and then down, rounded to bytes in between. The order is part of the golden pixels.
void Renderer::run(const std::vector<Stage>& stages, Picture picture, Canvas out, FastPaths fast) {
  const Resampler& resampler = fast.vector_resize ? fastest_resampler() : portable_resampler();
  for (size_t i = 0; i < stages.size(); ++i) {
    const auto& [rows, columns] = stages[i];
    const Canvas target =
        i + 1 == stages.size() ? out : between_passes_[i % 2].canvas(rows.outputs(), columns.outputs());
    if (columns.copies_input()) {
      resampler.down(picture, rows, target);
    } else if (rows.copies_input()) {
      resampler.across(picture, columns, target);
    } else {
      const Canvas half = half_resized_.canvas(picture.height, target.width);
      resampler.across(picture, columns, half);
      resampler.down(finished(half), rows, target);
    }
    picture = finished(target);
  }
}

void Renderer::render_jpeg(Bytes file, Orientation orientation, const Recipe& recipe, FastPaths fast) {
  const TrimOnExit trim{*this};
  Jpeg jpeg(file, fast.own_huffman ? &scan_ : nullptr);
  const std::vector<Stage> stages =
      orientation.swaps_sides() ? plan(recipe, jpeg.width(), jpeg.height()) : plan(recipe, jpeg.height(), jpeg.width());
  const Region region = orientation.stored_region(stages.front().input(), jpeg.height(), jpeg.width());
  run(stages, orientation.set_upright(jpeg.decode(region, decoded_), upright_), recipe.out(), fast);
}

void Renderer::render_pixels(Picture upright, const Recipe& recipe, FastPaths fast) {
  if (upright.height < 1 || upright.width < 1) throw std::invalid_argument("a picture cannot be empty");
  const TrimOnExit trim{*this};
  const std::vector<Stage> stages = plan(recipe, upright.height, upright.width);
  run(stages, upright.cut(stages.front().input()), recipe.out(), fast);
}

void Renderer::verify_jpeg(Bytes file) {
  const TrimOnExit trim{*this};
  Jpeg(file, &scan_).verify(decoded_);
}

Renderer::TrimOnExit::~TrimOnExit() {
  renderer.scan_.trim();
  renderer.decoded_.trim();
  renderer.upright_.trim();
  renderer.half_resized_.trim();
  for (Scratch& scratch : renderer.between_passes_) scratch.trim();
}

}  // namespace feedline
