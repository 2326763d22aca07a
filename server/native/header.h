// A JPEG's size and kind, from its markers: the usual case of kernels/header.py, which has the last word on all others.
#pragma once

#include <optional>

#include "picture.h"

namespace feedline {

struct PlainHeader {
  int height, width;  // Upright.
  int orientation;
  bool multi_scan;
};

// Nothing unless this is an 8-bit JPEG of 1 or 3 components with orderly segments, an allowed size and an end marker.
std::optional<PlainHeader> read_plain_header(Bytes file);

}  // namespace feedline
