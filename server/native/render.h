// One image from its file or its pixels, through its passes, into its place in the batch.
#pragma once

#include <vector>

#include "orientation.h"
#include "picture.h"
#include "resample.h"
#include "scan.h"
#include "taps.h"

namespace feedline {

constexpr int kPassWidth = 12;

// The passes of one image, checked. Throws std::invalid_argument.
class Recipe {
 public:
  struct Pass {
    Axis rows, columns;
  };

  // `numbers` holds kPassWidth for each pass, laid out as in kernels/interface.py.
  Recipe(const int32_t* numbers, size_t count, Canvas out);

  const std::vector<Pass>& passes() const { return passes_; }
  Canvas out() const { return out_; }

 private:
  std::vector<Pass> passes_;
  Canvas out_;
};

// Turned off only to compare a fast path with its plain twin. Neither changes a pixel.
struct FastPaths {
  bool vector_resize = true;
  bool own_huffman = true;
};

// Holds one thread's working memory, and nothing about any file. Every method throws BadSample.
class Renderer {
 public:
  void render_jpeg(Bytes file, Orientation orientation, const Recipe& recipe, FastPaths fast);
  void render_pixels(Picture upright, const Recipe& recipe, FastPaths fast);
  void verify_jpeg(Bytes file);

 private:
  struct Stage {
    Taps rows, columns;
    Region input() const { return {rows.input, columns.input}; }
  };
  struct TrimOnExit {
    Renderer& renderer;
    ~TrimOnExit();
  };

  static std::vector<Stage> plan(const Recipe& recipe, int height, int width);
  void run(const std::vector<Stage>& stages, Picture picture, Canvas out, FastPaths fast);

  Scan scan_;
  Scratch decoded_, upright_, half_resized_, between_passes_[2];
};

}  // namespace feedline
