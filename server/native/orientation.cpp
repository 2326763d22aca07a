#include "orientation.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace feedline {

Orientation::Orientation(int value)
    : rows_reversed_(value == 3 || value == 4 || value == 6 || value == 7),
      columns_reversed_(value == 2 || value == 3 || value == 7 || value == 8),
      transposed_(value >= 5) {
  if (value < 1 || value > 8) throw std::invalid_argument("an orientation must be from 1 to 8");
}

// The last stored pixel may reach beyond the picture, and reversing makes it the first.
std::pair<Grid, Grid> Orientation::upright_grids(int stored_height, int stored_width, int reduction) const {
  const auto grid = [&](int side, bool reversed) {
    const int size = divide_up(side, reduction);
    return Grid{size, reduction, reversed ? size * reduction - side : 0};
  };
  const Grid rows = grid(stored_height, rows_reversed_), columns = grid(stored_width, columns_reversed_);
  return transposed_ ? std::pair(columns, rows) : std::pair(rows, columns);
}

Region Orientation::stored_region(Region region, int stored_height, int stored_width) const {
  if (transposed_) std::swap(region.rows, region.columns);
  if (rows_reversed_) region.rows.start = stored_height - region.rows.end();
  if (columns_reversed_) region.columns.start = stored_width - region.columns.end();
  return region;
}

Orientation::Turned Orientation::turn(int stored_height, int stored_width, ptrdiff_t stride) const {
  const ptrdiff_t corner =
      (rows_reversed_ ? (stored_height - 1) * stride : 0) + (columns_reversed_ ? (stored_width - 1) * kChannels : 0);
  const ptrdiff_t down = rows_reversed_ ? -stride : stride, right = columns_reversed_ ? -kChannels : kChannels;
  if (transposed_) return {stored_width, stored_height, corner, right, down};
  return {stored_height, stored_width, corner, down, right};
}

Picture Orientation::set_upright(Picture stored, Scratch& scratch) const {
  if (is_upright()) return stored;
  const auto [height, width, corner, down, right] = turn(stored.height, stored.width, stored.stride);

  // In strips, so that the stored rows which a transpose cuts across stay in the cache.
  constexpr ptrdiff_t kStrip = 64;
  const Canvas upright = scratch.canvas(height, width);
  for (ptrdiff_t left = 0; left < width; left += kStrip) {
    const ptrdiff_t end = std::min<ptrdiff_t>(left + kStrip, width);
    for (int y = 0; y < height; ++y) {
      for (ptrdiff_t x = left; x < end; ++x) {
        std::memcpy(upright.row(y) + x * kChannels, stored.data + corner + y * down + x * right, kChannels);
      }
    }
  }
  return finished(upright);
}

}  // namespace feedline
