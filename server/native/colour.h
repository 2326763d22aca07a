// What changes each pixel where it is. Canvases have no gaps between their rows.
#pragma once

#include <algorithm>

#include "picture.h"
#include "processor.h"

namespace feedline {

constexpr int kFactorBits = 12;  // Of the fraction of a factor.

inline uint8_t saturated(int value) { return static_cast<uint8_t>(std::min(std::max(value, 0), 255)); }

// The factor 0 gives `base`, 1 gives `value`, and more leads further from `base`.
inline uint8_t blend(int base, int value, int factor) {
  return saturated(base + (((value - base) * factor) >> kFactorBits));
}

void adjust_brightness(Canvas canvas, int factor, Instructions instructions);
void adjust_contrast(Canvas canvas, int factor, Instructions instructions);
void adjust_saturation(Canvas canvas, int factor, Instructions instructions);
// By `sixths` of the colour circle, from 0 to 6, with a fraction as of a factor.
void turn_hue(Canvas canvas, int sixths, Instructions instructions);
void posterize(Canvas canvas, int bits, Instructions instructions);
void solarize(Canvas canvas, int threshold, Instructions instructions);
void autocontrast(Canvas canvas);
void equalize(Canvas canvas);

// For each of 256 levels, an item of 1, 2, 4 or 8 bytes for the first channel or for all three.
struct Table {
  const uint8_t* items;
  int channels;
  int item_bytes;
};

// `out` has room for `table.channels` items a pixel.
void look_up(Picture picture, Table table, uint8_t* out);

}  // namespace feedline
