// From the planes of a video's frame to RGB, for one region. Chroma is interpolated linearly from where it is sited.
#pragma once

#include <array>

#include "picture.h"
#include "processor.h"

namespace feedline {

// Along one axis.
struct ChromaGrid {
  bool halved;
  int site;  // If halved, a sample lies so many half pixels beyond the first of its two pixels: 0, 1 or 2.

  int samples(int pixels) const { return halved ? (pixels + 1) / 2 : pixels; }
};

struct YuvFrame {
  static constexpr int kMaxDepth = 12;  // Sixteen times a sample must fit 16 bits.

  std::array<const uint8_t*, 3> planes;
  std::array<ptrdiff_t, 3> strides;  // In bytes.
  int height, width;
  int depth;  // Above 8 bits, a sample has two bytes.
  ChromaGrid down, across;
  double red_share, blue_share;  // Of the luma: the matrix's Kr and Kb.
  bool full_range;

  // A pixel's value does not depend on the region.
  Picture pixels(Region region, Scratch& scratch, Instructions instructions) const;
};

}  // namespace feedline
