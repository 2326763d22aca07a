#include "colour.h"

#include <array>
#include <cstring>

#include "vectorized.h"

namespace feedline {
namespace {

constexpr int kLevels = 256;
using Histogram = std::array<int64_t, kLevels>;

template <class Byte>
int64_t pixels_in(View<Byte> view) {
  return int64_t{view.height} * view.width;
}

// ITU-R 601, with weights whose sum is exact, so that a grey stays as it is.
int luma(const uint8_t* rgb) { return (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16; }

// Visits the pixels, or with a `kStep` of 1 their bytes.
template <int kStep, class Visit>
void for_each(Canvas canvas, Instructions instructions, Visit visit) {
  vectorized(instructions, [=] {
    uint8_t* const bytes = canvas.data;
    const int64_t count = pixels_in(canvas) * kChannels / kStep;
    for (int64_t i = 0; i < count; ++i) visit(bytes + i * kStep);
  });
}

// Rounded down, which puts it between Pillow's, which is rounded, and torchvision's, which cuts off each pixel's grey.
int mean_luma(Canvas canvas, Instructions instructions) {
  int64_t sum = 0;
  vectorized(instructions, [&sum, canvas] {
    int64_t total = 0;
    for (int64_t i = 0; i < pixels_in(canvas); ++i) total += luma(canvas.data + i * kChannels);
    sum = total;
  });
  return static_cast<int>(sum / pixels_in(canvas));
}

template <int kOutChannels, int kItemBytes>
void look_up_items(Picture picture, const uint8_t* items, uint8_t* out) {
  const uint8_t* pixel = picture.data;
  for (int64_t left = pixels_in(picture); left > 0; --left, pixel += kChannels) {
    for (int c = 0; c < kOutChannels; ++c, out += kItemBytes) {
      std::memcpy(out, items + (pixel[c] * kOutChannels + c) * kItemBytes, kItemBytes);
    }
  }
}

template <int kItemBytes>
void look_up_channels(Picture picture, Table table, uint8_t* out) {
  if (table.channels == 1) return look_up_items<1, kItemBytes>(picture, table.items, out);
  look_up_items<kChannels, kItemBytes>(picture, table.items, out);
}

// `new_level(level, below, histogram, least, greatest)` is asked about each level of each channel, where `below` pixels
// are darker than `level`, and `least` and `greatest` are the ends of the levels in use.
template <class NewLevel>
void remap_by_histogram(Canvas canvas, NewLevel new_level) {
  Histogram histograms[kChannels] = {};
  const uint8_t* pixel = canvas.data;
  for (int64_t left = pixels_in(canvas); left > 0; --left, pixel += kChannels) {
    for (int c = 0; c < kChannels; ++c) ++histograms[c][pixel[c]];
  }
  uint8_t table[kLevels * kChannels];
  for (int c = 0; c < kChannels; ++c) {
    const Histogram& histogram = histograms[c];
    int least = 0, greatest = kLevels - 1;
    while (histogram[least] == 0) ++least;
    while (histogram[greatest] == 0) --greatest;
    int64_t below = 0;
    for (int level = 0; level < kLevels; below += histogram[level++]) {
      table[level * kChannels + c] = saturated(new_level(level, below, histogram, least, greatest));
    }
  }
  look_up_items<kChannels, 1>(finished(canvas), table, canvas.data);
}

}  // namespace

void adjust_brightness(Canvas canvas, int factor, Instructions instructions) {
  for_each<1>(canvas, instructions, [=](uint8_t* byte) { *byte = blend(0, *byte, factor); });
}

void adjust_contrast(Canvas canvas, int factor, Instructions instructions) {
  const int mean = mean_luma(canvas, instructions);
  for_each<1>(canvas, instructions, [=](uint8_t* byte) { *byte = blend(mean, *byte, factor); });
}

void adjust_saturation(Canvas canvas, int factor, Instructions instructions) {
  for_each<kChannels>(canvas, instructions, [=](uint8_t* rgb) {
    const int grey = luma(rgb);
    for (int c = 0; c < kChannels; ++c) rgb[c] = blend(grey, rgb[c], factor);
  });
}

// A turn keeps a pixel's greatest and least channel. So hue is measured in units of their difference, and no division
// is needed on the way to HSV or back.
void turn_hue(Canvas canvas, int sixths, Instructions instructions) {
  for_each<kChannels>(canvas, instructions, [=](uint8_t* rgb) {
    const int r = rgb[0], g = rgb[1], b = rgb[2];
    const int most = std::max(r, std::max(g, b)), chroma = most - std::min(r, std::min(g, b));
    const int hue = most == r ? g - b : most == g ? 2 * chroma + b - r : 4 * chroma + r - g;
    const int sixth = chroma << kFactorBits, turned = hue * (1 << kFactorBits) + sixths * chroma;
    for (int c = 0; c < kChannels; ++c) {
      int place = turned + (5 - 2 * c) * sixth;  // From 0 to less than three turns.
      place -= place >= 6 * sixth ? 6 * sixth : 0;
      place -= place >= 6 * sixth ? 6 * sixth : 0;
      const int drop = std::max(std::min(std::min(place, 4 * sixth - place), sixth), 0);
      rgb[c] = static_cast<uint8_t>(most - ((drop + (1 << (kFactorBits - 1))) >> kFactorBits));
    }
  });
}

void posterize(Canvas canvas, int bits, Instructions instructions) {
  const auto kept = static_cast<uint8_t>(0xFF00 >> bits);
  for_each<1>(canvas, instructions, [=](uint8_t* byte) { *byte &= kept; });
}

void solarize(Canvas canvas, int threshold, Instructions instructions) {
  if (threshold >= kLevels) return;
  const auto least = static_cast<uint8_t>(threshold);  // Bytes are compared four times as many at once.
  for_each<1>(canvas, instructions, [=](uint8_t* byte) { *byte ^= *byte >= least ? 0xFF : 0; });
}

void autocontrast(Canvas canvas) {
  remap_by_histogram(canvas, [](int level, int64_t, const Histogram&, int least, int greatest) {
    return least == greatest ? level : (level - least) * 255 / (greatest - least);
  });
}

void equalize(Canvas canvas) {
  remap_by_histogram(canvas, [=](int level, int64_t below, const Histogram& histogram, int, int greatest) {
    const int64_t step = (pixels_in(canvas) - histogram[greatest]) / 255;
    return step == 0 ? level : static_cast<int>(std::min<int64_t>((below + step / 2) / step, 255));
  });
}

void look_up(Picture picture, Table table, uint8_t* out) {
  if (table.channels != 1 && table.channels != kChannels) throw std::invalid_argument("a table has 1 or 3 channels");
  switch (table.item_bytes) {
    case 1:
      return look_up_channels<1>(picture, table, out);
    case 2:
      return look_up_channels<2>(picture, table, out);
    case 4:
      return look_up_channels<4>(picture, table, out);
    case 8:
      return look_up_channels<8>(picture, table, out);
  }
  throw std::invalid_argument("a table's items have 1, 2, 4 or 8 bytes");
}

}  // namespace feedline
