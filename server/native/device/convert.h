// From the planes to RGB as libjpeg-turbo does it, with a thread for each pixel.
#pragma once

#include "photo.h"

namespace feedline::gpu {

// One pixel of what `PixelLoops::upsample` makes.
inline int upsample(const Plane& plane, int y, int x) {
  const PlaneShape& shape = plane.shape;
  const auto [across, down, smooth] = shape.stretch;
  if (across * down == 1) return plane.samples[y * shape.columns + x];
  if (!smooth) return plane.samples[y / down * shape.columns + x / across];

  const int near = (down == 2 ? y / 2 : y) * shape.columns, far = shape.far_row(y) * shape.columns;
  const auto blend = [&](int column) { return 3 * plane.samples[near + column] + plane.samples[far + column]; };
  if (across == 1) return (blend(x) + 1 + y % 2) >> 2;
  const int neighbour = clamped(x / 2 + (x % 2 ? 1 : -1), 0, shape.width - 1);
  const int half = down == 2 ? 8 - x % 2 : 4 + 4 * (x % 2);
  return (3 * blend(x / 2) + blend(neighbour) + half) >> 4;
}

struct Convert {
  static int items(const Photo& photo, int) { return photo.pixels.size / kChannels; }

  static void work(const Photo& photo, int, int item) {
    const auto [rows, columns] = photo.region;
    const int y = rows.start + item / columns.size, x = columns.start + item % columns.size;
    uint32_t bytes = 0;  // In place of an array, which an index that varies would move out of the registers.
    for (int i = 0; i < photo.planes.size; ++i) bytes |= upsample(photo.planes[i], y, x) << 8 * photo.planes[i].channel;
    const int first = bytes & 255, second = bytes >> 8 & 255, third = bytes >> 16;

    const Array<uint8_t> pixel = photo.pixels.part(item * kChannels, kChannels);
    const auto put = [&](int red, int green, int blue) {
      pixel[0] = to_byte(red);
      pixel[1] = to_byte(green);
      pixel[2] = to_byte(blue);
    };
    if (photo.colours == Colours::kGrey) return put(first, first, first);
    if (photo.colours == Colours::kRgb) return put(first, second, third);
    const auto luma_and = [&](int cb_weight, int cr_weight) {  // JFIF's weights, times 2^16.
      return first + ((cb_weight * (second - 128) + cr_weight * (third - 128) + (1 << 15)) >> 16);
    };
    put(luma_and(0, 91881), luma_and(-22554, -46802), luma_and(116130, 0));
  }
};

}  // namespace feedline::gpu
