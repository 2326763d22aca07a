// Stretches a subsampled component to the picture's resolution, to the same bytes as libjpeg-turbo does.
#pragma once

#include <cstdint>

#include "device/plane_shape.h"
#include "processor.h"

namespace feedline {

// Rows are worked on in whole groups of samples, so that the loops have no slow remainder.
constexpr int kSampleGroup = 32;

// Writes one row of `count * stretch.across` pixels. `far` is the row that `near` is blended with, and lies below it if
// `lower`. The first and last samples are taken for the picture's edges. All rows have room for whole groups of
// samples, and `sums` for two samples more.
void upsample_row(Stretch stretch, const uint8_t* near, const uint8_t* far, bool lower, int count, uint16_t* sums,
                  uint8_t* out, Instructions instructions);

}  // namespace feedline
