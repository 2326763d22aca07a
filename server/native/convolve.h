// What mixes each pixel with its neighbours. `source` is a copy of what `canvas` holds.
#pragma once

#include "picture.h"
#include "processor.h"

namespace feedline {

constexpr int kMaxBlurRadius = 127;

// Blends with a 3 × 3 smoothing of the picture. The outermost pixels stay as they are.
void adjust_sharpness(Picture source, Canvas canvas, int factor, Instructions instructions);

// Beyond its edges the picture is mirrored, without the outermost pixel twice.
void blur(Picture source, Canvas canvas, double sigma, int radius_across, int radius_down, Instructions instructions);

}  // namespace feedline
