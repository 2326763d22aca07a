// One image from its file or its pixels, through its passes, into its place in the batch.
#pragma once

#include <vector>

#include "entropy.h"
#include "picture.h"
#include "recipe.h"
#include "resample.h"

namespace feedline {

// Turned off only to compare a fast path with its plain twin. Neither changes a pixel.
struct FastPaths {
  bool avx2 = true;
  bool own_huffman = true;

  Instructions instructions() const { return avx2 ? best_instructions() : Instructions::kPortable; }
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
  struct TrimOnExit {
    Renderer& renderer;
    ~TrimOnExit();
  };

  template <class Rows>
  void resize(const Pass& pass, Rows rows_of_input, Canvas out, const Resampler& resampler);
  template <class Rows>
  void run(const std::vector<Pass>& passes, Rows rows_of_input, Canvas out, FastPaths fast);

  Entropy entropy_;
  Scratch decoded_, coloured_, upright_, half_resized_, between_passes_[2];
};

}  // namespace feedline
