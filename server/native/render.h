// One image from its file or its pixels, through its passes, into its place in the batch.
#pragma once

#include <functional>
#include <vector>

#include "entropy.h"
#include "picture.h"
#include "pixel_loops.h"
#include "recipe.h"
#include "yuv.h"

namespace feedline {

// Turned off only to compare a fast path with its plain twin. Neither changes a pixel.
struct FastPaths {
  Instructions instructions = best_instructions();
  bool own_huffman = true;
};

// Holds one thread's working memory, and nothing that ties it to any file. Every method throws BadSample.
class Renderer {
 public:
  // True if the seek index served.
  bool render_jpeg(const JpegSource& source, const Recipe& recipe, FastPaths fast);
  void render_pixels(Picture upright, const Recipe& recipe, FastPaths fast);
  void render_yuv(const YuvFrame& frame, Orientation orientation, const Recipe& recipe, FastPaths fast);
  // `rows_of` gives whole rows of the picture, which need last only until its next call. It may throw.
  void render_rows(int height, int width, const std::function<Picture(Span)>& rows_of, const Recipe& recipe,
                   FastPaths fast);
  void verify_jpeg(Bytes file);
  std::vector<uint8_t> index_jpeg(Bytes file);

 private:
  struct TrimOnExit {
    Renderer& renderer;
    ~TrimOnExit();
  };

  template <class Rows>
  void resize(const Pass& pass, Rows rows_of_input, Canvas out, const PixelLoops& loops);
  template <class Rows>
  void run(const std::vector<Pass>& passes, Rows rows_of_input, Canvas out, FastPaths fast);
  template <class Rows>
  void run_upright(const JpegPlan& plan, Rows stored_rows, Orientation orientation, Canvas out, FastPaths fast);

  Entropy entropy_;
  Scratch decoded_, coloured_, upright_, half_resized_, between_passes_[2];
};

}  // namespace feedline
