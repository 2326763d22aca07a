#include "convolve.h"

#include <cmath>

#include "colour.h"
#include "vectorized.h"

namespace feedline {
namespace {

constexpr int kWeightBits = 16;
constexpr int kSpareBits = 8;  // Of the fraction that is kept between the two passes of a blur. The sums fill 32 bits.

void sharpen_row(const uint8_t* above, const uint8_t* row, const uint8_t* below, uint8_t* __restrict out,
                 ptrdiff_t bytes, int factor) {
  const auto column = [=](ptrdiff_t i) { return above[i] + row[i] + below[i]; };
  for (ptrdiff_t i = kChannels; i < bytes - kChannels; ++i) {
    const auto sum = static_cast<uint16_t>(column(i - kChannels) + column(i) + column(i + kChannels) + 4 * row[i] + 6);
    out[i] = blend(sum / 13, row[i], factor);
  }
}

// From the centre outwards, as far as they are not zero. The centre takes up the rounding.
std::vector<uint32_t> gaussian_weights(double sigma, int radius) {
  std::vector<double> bell(radius + 1, 1.0);
  double sides = 0;
  for (int i = 1; i <= radius; ++i) sides += bell[i] = std::exp(-0.5 * (i / sigma) * (i / sigma));
  std::vector<uint32_t> weights{1 << kWeightBits};
  for (int i = 1; i <= radius; ++i) {
    const auto weight = static_cast<uint32_t>(bell[i] / (1 + 2 * sides) * (1 << kWeightBits) + 0.5);
    if (weight == 0) break;
    weights.push_back(weight);
    weights[0] -= 2 * weight;
  }
  return weights;
}

int mirrored(int place, int size) {
  const int period = std::max(2 * size - 2, 1);
  place = std::abs(place) % period;
  return place < size ? place : period - place;
}

// `line_at(distance)` gives the values so far to one side or, if it is negative, to the other.
template <class LineAt>
void weigh(const std::vector<uint32_t>& weights, LineAt line_at, uint32_t* __restrict sums, ptrdiff_t count) {
  const auto* centre = line_at(0);
  const uint32_t centre_weight = weights[0];
  for (ptrdiff_t i = 0; i < count; ++i) sums[i] = centre_weight * centre[i];
  for (int distance = 1; distance < static_cast<int>(weights.size()); ++distance) {
    const auto *before = line_at(-distance), *after = line_at(distance);
    const uint32_t weight = weights[distance];
    for (ptrdiff_t i = 0; i < count; ++i) sums[i] += weight * (before[i] + after[i]);
  }
}

constexpr uint32_t rounded(uint32_t sum, int bits) { return (sum + (1u << (bits - 1))) >> bits; }

}  // namespace

void adjust_sharpness(Picture source, Canvas canvas, int factor, Instructions instructions) {
  vectorized(instructions, [=] {
    for (int y = 1; y < source.height - 1; ++y) {
      sharpen_row(source.row(y - 1), source.row(y), source.row(y + 1), canvas.row(y), source.row_bytes(), factor);
    }
  });
}

void blur(Picture source, Canvas canvas, double sigma, int radius_across, int radius_down, Instructions instructions) {
  const auto across = gaussian_weights(sigma, radius_across), down = gaussian_weights(sigma, radius_down);
  const int margin = static_cast<int>(across.size()) - 1;
  std::vector<uint32_t> padded(source.row_bytes() + 2 * margin * kChannels), sums(source.row_bytes());
  vectorized(instructions, [&] {
    const ptrdiff_t count = source.row_bytes();
    uint32_t* const line = padded.data() + margin * kChannels;
    const auto pixel_at = [line](ptrdiff_t x) { return line + x * kChannels; };
    for (int y = 0; y < source.height; ++y) {
      const auto row_at = [&](int distance) { return source.row(mirrored(y + distance, source.height)); };
      weigh(down, row_at, line, count);
      for (ptrdiff_t i = 0; i < count; ++i) line[i] = rounded(line[i], kWeightBits - kSpareBits);
      for (int i = 1; i <= margin; ++i) {
        for (const int x : {-i, source.width - 1 + i}) {
          std::copy_n(pixel_at(mirrored(x, source.width)), kChannels, pixel_at(x));
        }
      }
      uint32_t* const totals = sums.data();
      uint8_t* const out = canvas.row(y);
      weigh(across, pixel_at, totals, count);
      for (ptrdiff_t i = 0; i < count; ++i) out[i] = static_cast<uint8_t>(rounded(totals[i], kWeightBits + kSpareBits));
    }
  });
}

}  // namespace feedline
