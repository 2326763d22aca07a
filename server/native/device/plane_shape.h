// How one component's samples lie under the MCUs that are decoded.
#pragma once

#include "basics.h"

namespace feedline {

struct Stretch {
  int across, down;  // Pixels for each sample.
  bool smooth;       // Blends each sample 3 : 1 with its neighbour, instead of repeating it. Needs factors of 1 or 2.

  // What rounds the left and the right pixel of a smooth stretch across, in sixteenths.
  int left_half() const { return down == 2 ? 8 : 4; }
  int right_half() const { return down == 2 ? 7 : 8; }
};

struct PlaneShape {
  int side;                       // Of a block in samples: 8, or less in a scaled decode.
  int blocks_down, blocks_across; // In an MCU.
  Stretch stretch;
  int rows, columns;  // Of samples.
  int height, width;  // The same, without what only fills up the picture's last MCUs.

  // The row of samples that the row of pixels `y` is blended with, beside its own.
  int far_row(int y) const { return stretch.down == 2 ? clamped(y / 2 + (y % 2 ? 1 : -1), 0, height - 1) : y; }
};

}  // namespace feedline
