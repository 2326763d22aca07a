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

// Across and then down, rounded to bytes in between. The order is part of the golden pixels.
template <class Rows>
void Renderer::resize(const Pass& pass, Rows rows_of_input, Canvas out, const Resampler& resampler) {
  const Taps rows = plan_taps(pass.rows), columns = plan_taps(pass.columns);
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
void Renderer::run(const std::vector<Pass>& passes, Rows rows_of_input, Canvas out, FastPaths fast) {
  const Resampler& resampler = resampler_for(fast.instructions());
  Picture previous{};
  for (size_t i = 0; i < passes.size(); ++i) {
    const Pass& pass = passes[i];
    const Canvas target =
        i + 1 == passes.size() ? out : between_passes_[i % 2].canvas(pass.rows.outputs(), pass.columns.outputs());
    if (i == 0) {
      resize(pass, rows_of_input, target, resampler);
    } else {
      resize(pass, WholePicture{previous}, target, resampler);
    }
    previous = finished(target);
  }
}

bool Renderer::render_jpeg(const JpegSource& source, const Recipe& recipe, FastPaths fast) {
  const TrimOnExit trim{*this};
  const Orientation& orientation = source.orientation;
  entropy_.instructions = fast.instructions();
  Jpeg jpeg(source.file, source.reduction, fast.own_huffman ? &entropy_ : nullptr);
  const auto [passes, region] = recipe.plan(source, jpeg.height(), jpeg.width());
  const bool index_served = jpeg.decode(region, source.seek_index, decoded_);
  const DecodedRegion stored_rows{jpeg, coloured_};
  if (orientation.is_upright()) {
    run(passes, stored_rows, recipe.out(), fast);
  } else {
    const Picture upright = orientation.set_upright(stored_rows({0, region.rows.size}), upright_);
    run(passes, WholePicture{upright}, recipe.out(), fast);
  }
  return index_served;
}

void Renderer::render_pixels(Picture upright, const Recipe& recipe, FastPaths fast) {
  const TrimOnExit trim{*this};
  const std::vector<Pass> passes = recipe.plan({upright.height}, {upright.width});
  run(passes, WholePicture{upright.cut(passes.front().input())}, recipe.out(), fast);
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
