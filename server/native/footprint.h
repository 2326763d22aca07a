// Which MCUs of a JPEG one region of its picture needs, and how each component's samples lie under them.
#pragma once

#include "device/codebook.h"
#include "device/plane_shape.h"
#include "libjpeg.h"

namespace feedline {

struct Footprint {
  // `info` has started to decompress one scan that has all the components.
  Footprint(const jpeg_decompress_struct& info, Region wanted);

  Region window;                      // In MCUs.
  Region region;                      // What is wanted, from the window's corner.
  PlaneShape planes[kMaxComponents];  // In the order of the scan.
};

}  // namespace feedline
