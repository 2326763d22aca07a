// Affine maps of pictures and masks.
#pragma once

#include "picture.h"
#include "processor.h"

namespace feedline {

constexpr int kMatrixBits = 24;  // Of the fraction of a matrix's entries.

// From a place (x, y, 1) of the canvas to the x and the y of the source that it shows. The centre of the first pixel is
// at (0.5, 0.5).
struct Matrix {
  int64_t x[3];
  int64_t y[3];
};

// `fill` is the pixel that lies all round the source. Its size is that of any pixel: 1, 2, 3, 4 or 8 bytes.
void warp_nearest(Picture source, Canvas canvas, const Matrix& matrix, Bytes fill);

// For RGB alone.
void warp_bilinear(Picture source, Canvas canvas, const Matrix& matrix, const uint8_t* fill, Instructions instructions);
void warp_bicubic(Picture source, Canvas canvas, const Matrix& matrix, const uint8_t* fill, Instructions instructions);

}  // namespace feedline
