// Applies operations to pixels. kernels/operations.py says what they are, and kernels/reference_painter.py does the
// same arithmetic in NumPy. It is all in whole numbers, so that every compiler and processor gives the same bytes.
#pragma once

#include "picture.h"
#include "processor.h"

namespace feedline {

constexpr int kOperationWidth = 13;

enum class Kind {
  kNothing,
  kBrightness,
  kContrast,
  kSaturation,
  kHue,
  kSharpness,
  kPosterize,
  kSolarize,
  kAutocontrast,
  kEqualize,
  kBlur,
  kWarp,
  kErase,
  kNoise,
};

// Those of one picture: `count` rows of `kOperationWidth` numbers.
struct Operations {
  const double* numbers;
  size_t count;
};

// Pictures have no gaps between their rows. `canvas` is `source` itself or lies apart from it, and it may only be of
// another size if the first operation is a warp. Operations that make no sense throw std::invalid_argument.
class Painter {
 public:
  void paint(Picture source, Operations operations, Canvas canvas, Instructions instructions);

  // Applies just the warps, by nearest, to pixels of as many bytes as `fill` has.
  void move(Picture source, Operations operations, Canvas canvas, Bytes fill);

 private:
  template <class Apply>
  void run(Picture source, Operations operations, Canvas canvas, Apply apply);

  Picture apart_from(Canvas canvas, Picture picture);

  Scratch copy_;
};

}  // namespace feedline
