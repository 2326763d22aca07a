// The loops from a JPEG's coefficients to resized pixels, in a version for each set of instructions. Every version
// gives the same bytes. The vector ones are compiled from one body of code, in simd/.
#pragma once

#include <algorithm>
#include <cstring>

#include "device/plane_shape.h"
#include "picture.h"
#include "processor.h"
#include "scan.h"
#include "taps.h"

namespace feedline {

// Rows come in pairs, whose coefficients alternate. Rows and columns both go in the order 0 4 2 6 1 3 5 7. This spares
// the inverse DCT most of its shuffling.
inline constexpr BlockLayout kPairedLayout = [] {
  constexpr int kRank[] = {0, 4, 2, 5, 1, 6, 3, 7};
  BlockLayout layout{};
  for (int i = 0; i < 64; ++i) {
    const int row = kRank[i / 8], column = kRank[i % 8];
    layout[i] = static_cast<uint8_t>(row / 2 * 16 + column * 2 + row % 2);
  }
  return layout;
}();

// Blocks at even distances, whose samples lie side by side at even distances.
struct BlockRun {
  const Block* blocks;
  int count, step;
  uint8_t* out;
  ptrdiff_t out_step, stride;
};

// One row of pixels of a subsampled component. The first and last samples are taken for the picture's edges.
struct SampleRows {
  const uint8_t* near;
  const uint8_t* far;  // The row that `near` is blended with.
  bool lower;          // Whether `far` lies below it.
  int count;
};

// So that they have no slow remainder, `upsample` and `to_rgb` may go on for this many samples beyond a row's end.
constexpr int kSpareSamples = 64;

struct PixelLoops {
  const char* name;

  // `in` holds exactly the taps' input along the axis that changes, and has the size of `out` along the other.
  void (*across)(Picture in, const Taps& taps, Canvas out);
  void (*down)(Picture in, const Taps& taps, Canvas out);

  // Writes `rows.count * stretch.across` pixels, as libjpeg-turbo has them.
  void (*upsample)(Stretch stretch, SampleRows rows, uint8_t* out);

  // The last two are null where libjpeg-turbo's own serve.

  // libjpeg's accurate inverse DCT, of blocks and quantizers in kPairedLayout. False if it stopped at a block with
  // values far beyond any picture's, with which libjpeg's arithmetic overflows.
  bool (*inverse_dct)(const BlockRun& run, const Block& quantizers);
  void (*to_rgb)(const uint8_t* luma, const uint8_t* cb, const uint8_t* cr, int count, uint8_t* out);
};

// The vector versions leave rare cases to these.
void across_portably(Picture in, const Taps& taps, Canvas out);
void down_portably(Picture in, const Taps& taps, Canvas out);
void upsample_portably(Stretch stretch, SampleRows rows, uint8_t* out);

// Two numbers side by side, as the vector operations take their weights.
constexpr int32_t pair16(int first, int second) { return second * 65536 + static_cast<uint16_t>(first); }
constexpr int16_t pair8(int first, int second) { return static_cast<int16_t>(second * 256 + (first & 255)); }

// Only those for the processor's family are defined.
extern const PixelLoops kPortableLoops, kAvx2Loops, kAvx512Loops, kNeonLoops;

const PixelLoops& loops_for(Instructions instructions);

}  // namespace feedline
