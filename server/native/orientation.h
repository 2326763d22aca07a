// EXIF orientation: how the picture in a file is turned and mirrored to stand upright.
#pragma once

#include "picture.h"

namespace feedline {

class Orientation {
 public:
  // Throws std::invalid_argument outside 1 to 8.
  explicit Orientation(int exif_value);

  bool swaps_sides() const { return transposed_; }

  // Where a region of the upright picture lies in the stored one.
  Region stored_region(Region upright, int stored_height, int stored_width) const;

  // `stored` itself if it is upright already.
  Picture set_upright(Picture stored, Scratch& scratch) const;

 private:
  // The stored rows and columns are reversed first, and then transposed.
  bool rows_reversed_, columns_reversed_, transposed_;
};

}  // namespace feedline
