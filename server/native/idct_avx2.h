// libjpeg's accurate inverse DCT, to the same bytes, from coefficients that are laid out to spare it most shuffling.
#pragma once

#include "scan.h"

namespace feedline {

// Rows come in pairs, whose coefficients alternate. Rows and columns both go in the order 0 4 2 6 1 3 5 7.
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
  Block* blocks;
  int count, step;
  uint8_t* out;
  ptrdiff_t out_step, stride;
};

// Only for Instructions::kAvx2. The blocks and `quantizers` are in that layout, and aligned to 32 bytes.
// False if it stopped at a block with values far beyond any picture's, with which libjpeg's arithmetic overflows.
bool inverse_dct_avx2(const BlockRun& run, const Block& quantizers);

}  // namespace feedline
