// The pixel loops of the resize. Every version of them gives the same bytes.
#pragma once

#include "picture.h"
#include "processor.h"
#include "taps.h"

namespace feedline {

// `in` holds exactly the taps' input along the axis that changes, and has the size of `out` along the other.
struct Resampler {
  const char* name;
  void (*across)(Picture in, const Taps& taps, Canvas out);
  void (*down)(Picture in, const Taps& taps, Canvas out);
};

const Resampler& portable_resampler();

const Resampler& resampler_for(Instructions instructions);

}  // namespace feedline
