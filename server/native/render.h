// One image from its file or its pixels, through its passes, into its place in the batch.
#pragma once

#include <vector>

#include "entropy.h"
#include "orientation.h"
#include "picture.h"
#include "resample.h"
#include "taps.h"

namespace feedline {

constexpr int kPassWidth = 13;

// The passes of one image, checked. Throws std::invalid_argument.
class Recipe {
 public:
  struct Pass {
    Axis rows, columns;
  };

  // `numbers` holds kPassWidth for each pass, laid out as in kernels/interface.py.
  Recipe(const int32_t* numbers, size_t count, Canvas out);

  // Throws unless `reduction` is 1, or is 2, 4 or 8 and leaves the first window no smaller than its resized size.
  void check_reduction(int reduction) const;

  const std::vector<Pass>& passes() const { return passes_; }
  Canvas out() const { return out_; }

 private:
  std::vector<Pass> passes_;
  Canvas out_;
};

// Turned off only to compare a fast path with its plain twin. Neither changes a pixel.
struct FastPaths {
  bool avx2 = true;
  bool own_huffman = true;

  Instructions instructions() const { return avx2 ? best_instructions() : Instructions::kPortable; }
};

struct JpegSource {
  Bytes file;
  Orientation orientation;
  int reduction = 1;   // As Recipe::check_reduction allows.
  Bytes seek_index{};  // Passed over unless it is this file's.
};

// Holds one thread's working memory, and nothing that ties it to any file. Every method throws BadSample.
class Renderer {
 public:
  // True if the seek index served.
  bool render_jpeg(const JpegSource& source, const Recipe& recipe, FastPaths fast);
  void render_pixels(Picture upright, const Recipe& recipe, FastPaths fast);
  void verify_jpeg(Bytes file);
  std::vector<uint8_t> index_jpeg(Bytes file);

 private:
  struct Stage {
    Taps rows, columns;
    Region input() const { return {rows.input, columns.input}; }
  };
  struct TrimOnExit {
    Renderer& renderer;
    ~TrimOnExit();
  };

  static std::vector<Stage> plan(const Recipe& recipe, Grid rows, Grid columns);
  template <class Rows>
  void resize(const Stage& stage, Rows rows_of_input, Canvas out, const Resampler& resampler);
  template <class Rows>
  void run(const std::vector<Stage>& stages, Rows rows_of_input, Canvas out, FastPaths fast);

  Entropy entropy_;
  Scratch decoded_, coloured_, upright_, half_resized_, between_passes_[2];
};

}  // namespace feedline
