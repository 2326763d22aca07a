// EXIF orientation: how the picture in a file is turned and mirrored to stand upright.
#pragma once

#include <utility>

#include "device/sampler.h"
#include "picture.h"

namespace feedline {

class Orientation {
 public:
  // Throws std::invalid_argument outside 1 to 8.
  explicit Orientation(int exif_value);

  bool is_upright() const { return !rows_reversed_ && !columns_reversed_ && !transposed_; }

  // The rows and the columns of the upright picture, when the stored one is decoded at 1 / `reduction` of its size.
  std::pair<Grid, Grid> upright_grids(int stored_height, int stored_width, int reduction) const;

  // Where a region of the upright picture lies in the stored one.
  Region stored_region(Region upright, int stored_height, int stored_width) const;

  // The size of the upright picture, and where its pixels lie in the stored one, in bytes.
  struct Turned {
    int height, width;
    ptrdiff_t corner, down, right;
  };
  Turned turn(int stored_height, int stored_width, ptrdiff_t stride) const;

  // `stored` itself if it is upright already.
  Picture set_upright(Picture stored, Scratch& scratch) const;

 private:
  // The stored rows and columns are reversed first, and then transposed.
  bool rows_reversed_, columns_reversed_, transposed_;
};

}  // namespace feedline
