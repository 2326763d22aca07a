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

// The same, for a frame of a video.
struct FrameRegion {
  static constexpr int kStripRows = 16;
  const YuvFrame& frame;
  Region region;
  Scratch& scratch;
  Instructions instructions;
  Picture operator()(Span rows) const {
    return frame.pixels({{region.rows.start + rows.start, rows.size}, region.columns}, scratch, instructions);
  }
};

// Fetched a strip at a time, for the same reason.
struct FetchedRows {
  static constexpr int kStripRows = 16;
  const std::function<Picture(Span)>& rows_of;
  Region region;
  Picture operator()(Span rows) const {
    return rows_of({region.rows.start + rows.start, rows.size}).cut({{0, rows.size}, region.columns});
  }
};

}  // namespace

// Across and then down, rounded to bytes in between. The order is part of the golden pixels.
template <class Rows>
void Renderer::resize(const Pass& pass, Rows rows_of_input, Canvas out, const PixelLoops& loops) {
  const Taps rows = plan_taps(pass.rows), columns = plan_taps(pass.columns);
  const int height = rows.input.size;
  if (columns.copies_input()) return loops.down(rows_of_input({0, height}), rows, out);
  const bool only_across = rows.copies_input();
  const Canvas half = only_across ? out : half_resized_.canvas(height, out.width);
  for (Span strip{0, 0}; strip.end() < height;) {
    strip = {strip.end(), std::min(Rows::kStripRows, height - strip.end())};
    loops.across(rows_of_input(strip), columns, half.cut({strip, {0, half.width}}));
  }
  if (!only_across) loops.down(finished(half), rows, out);
}

template <class Rows>
void Renderer::run(const std::vector<Pass>& passes, Rows rows_of_input, Canvas out, FastPaths fast) {
  const PixelLoops& loops = loops_for(fast.instructions);
  Picture previous{};
  for (size_t i = 0; i < passes.size(); ++i) {
    const Pass& pass = passes[i];
    const Canvas target =
        i + 1 == passes.size() ? out : between_passes_[i % 2].canvas(pass.rows.outputs(), pass.columns.outputs());
    if (i == 0) {
      resize(pass, rows_of_input, target, loops);
    } else {
      resize(pass, WholePicture{previous}, target, loops);
    }
    previous = finished(target);
  }
}

template <class Rows>
void Renderer::run_upright(const JpegPlan& plan, Rows stored_rows, Orientation orientation, Canvas out,
                           FastPaths fast) {
  if (orientation.is_upright()) return run(plan.passes, stored_rows, out, fast);
  run(plan.passes, WholePicture{orientation.set_upright(stored_rows({0, plan.region.rows.size}), upright_)}, out, fast);
}

bool Renderer::render_jpeg(const JpegSource& source, const Recipe& recipe, FastPaths fast) {
  const TrimOnExit trim{*this};
  entropy_.instructions = fast.instructions;
  Jpeg jpeg(source.file, source.reduction, fast.own_huffman ? &entropy_ : nullptr);
  const JpegPlan plan = recipe.plan(source, jpeg.height(), jpeg.width());
  const bool index_served = jpeg.decode(plan.region, source.seek_index, decoded_);
  run_upright(plan, DecodedRegion{jpeg, coloured_}, source.orientation, recipe.out(), fast);
  return index_served;
}

void Renderer::render_yuv(const YuvFrame& frame, Orientation orientation, const Recipe& recipe, FastPaths fast) {
  const TrimOnExit trim{*this};
  const JpegPlan plan = recipe.plan({{}, orientation}, frame.height, frame.width);
  run_upright(plan, FrameRegion{frame, plan.region, coloured_, fast.instructions}, orientation, recipe.out(), fast);
}

void Renderer::render_pixels(Picture upright, const Recipe& recipe, FastPaths fast) {
  const TrimOnExit trim{*this};
  const std::vector<Pass> passes = recipe.plan({upright.height}, {upright.width});
  run(passes, WholePicture{upright.cut(passes.front().input())}, recipe.out(), fast);
}

void Renderer::render_rows(int height, int width, const std::function<Picture(Span)>& rows_of, const Recipe& recipe,
                           FastPaths fast) {
  const TrimOnExit trim{*this};
  const std::vector<Pass> passes = recipe.plan({height}, {width});
  run(passes, FetchedRows{rows_of, passes.front().input()}, recipe.out(), fast);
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
