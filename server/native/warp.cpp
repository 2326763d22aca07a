#include "warp.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "colour.h"
#include "vectorized.h"

namespace feedline {
namespace {

constexpr int64_t kOne = int64_t{1} << kMatrixBits;
constexpr int kPlaceBits = kMatrixBits + 1;  // Pixels' centres lie at halves.
constexpr int kWeightBits = 10;
constexpr int kWhole = 1 << kWeightBits;

// Calls `sample(x, y, out)` for each pixel of the canvas, with its place in the source, moved by `offset`. Places are
// summed without a sign, so that one absurdly far away wraps round as in NumPy.
template <int kPixelBytes, class Sample>
void for_each_place(Canvas canvas, Matrix matrix, int64_t offset, Sample sample) {
  const uint64_t x_step = 2 * static_cast<uint64_t>(matrix.x[0]), y_step = 2 * static_cast<uint64_t>(matrix.y[0]);
  for (int row = 0; row < canvas.height; ++row) {
    const auto first = [=](const int64_t* entries) {
      return entries[0] + entries[1] * (2 * static_cast<uint64_t>(row) + 1) + entries[2] * uint64_t{2} + offset;
    };
    uint64_t x = first(matrix.x), y = first(matrix.y);
    uint8_t* out = canvas.row(row);
    for (int left = canvas.width; left > 0; --left, x += x_step, y += y_step, out += kPixelBytes) {
      sample(static_cast<int64_t>(x), static_cast<int64_t>(y), out);
    }
  }
}

template <int kPixelBytes>
const uint8_t* pixel_or(const uint8_t* fill, Picture source, int64_t column, int64_t row) {
  const bool inside = static_cast<uint64_t>(column) < static_cast<uint64_t>(source.width) &&
                      static_cast<uint64_t>(row) < static_cast<uint64_t>(source.height);
  return inside ? source.data + row * source.stride + column * kPixelBytes : fill;
}

// Every interpolation then comes to a copy. A policy's shifts are of this kind.
bool shifts_by_whole_pixels(const Matrix& matrix) {
  const auto &x = matrix.x, &y = matrix.y;
  return x[0] == kOne && x[1] == 0 && x[2] % kOne == 0 && y[0] == 0 && y[1] == kOne && y[2] % kOne == 0;
}

template <int kPixelBytes>
void copy_shifted(Picture source, Canvas canvas, const Matrix& matrix, const uint8_t* fill) {
  const int64_t left = matrix.x[2] / kOne, top = matrix.y[2] / kOne;
  const int64_t start = std::clamp<int64_t>(-left, 0, canvas.width);
  const int64_t end = std::clamp<int64_t>(source.width - left, start, canvas.width);
  for (int row = 0; row < canvas.height; ++row) {
    uint8_t* const out = canvas.row(row);
    const auto fill_between = [=](int64_t from, int64_t to) {
      for (int64_t x = from; x < to; ++x) std::memcpy(out + x * kPixelBytes, fill, kPixelBytes);
    };
    if (start == end || top + row < 0 || top + row >= source.height) {
      fill_between(0, canvas.width);
      continue;
    }
    const uint8_t* const shown = source.data + (top + row) * source.stride + (left + start) * kPixelBytes;
    fill_between(0, start);
    std::memcpy(out + start * kPixelBytes, shown, (end - start) * kPixelBytes);
    fill_between(end, canvas.width);
  }
}

template <int kPixelBytes>
void copy_nearest(Picture source, Canvas canvas, const Matrix& matrix, const uint8_t* fill) {
  if (shifts_by_whole_pixels(matrix)) return copy_shifted<kPixelBytes>(source, canvas, matrix, fill);
  for_each_place<kPixelBytes>(canvas, matrix, 0, [=](int64_t x, int64_t y, uint8_t* out) {
    std::memcpy(out, pixel_or<kPixelBytes>(fill, source, x >> kPlaceBits, y >> kPlaceBits), kPixelBytes);
  });
}

// Those of the pixels round a place. The cubic is the one that Pillow rotates with.
template <int kTaps>
std::array<int, kTaps> weights_at(int64_t place) {
  const int past = static_cast<int>(place >> (kPlaceBits - kWeightBits)) & (kWhole - 1), ahead = kWhole - past;
  if constexpr (kTaps == 2) {
    return {ahead, past};
  } else {
    const auto times = [=](int part) { return (past * ahead * part + kWhole * kWhole / 2) >> (2 * kWeightBits); };
    return {-times(ahead), ahead + times(ahead), past + times(past), -times(past)};
  }
}

// Red, green and blue side by side, and a fourth lane that means nothing.
using Lanes = int32_t __attribute__((vector_size(16)));

Lanes lanes_of(const uint8_t* pixel) { return Lanes{pixel[0], pixel[1], pixel[2]}; }

// One load in place of three. It needs a byte after the pixel.
Lanes lanes_from_word(const uint8_t* pixel) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  int32_t word;
  std::memcpy(&word, pixel, sizeof word);
  return (Lanes{} + word) >> Lanes{0, 8, 16, 24} & 0xFF;
}

template <int kTaps, class LanesAt>
void mix(int64_t x, int64_t y, LanesAt lanes_at, uint8_t* out) {
  const auto across = weights_at<kTaps>(x), down = weights_at<kTaps>(y);
  Lanes sums = Lanes{} + kWhole * kWhole / 2;
  for (int j = 0; j < kTaps; ++j) {
    Lanes row = {};
    for (int i = 0; i < kTaps; ++i) row += across[i] * lanes_at(i, j);
    sums += down[j] * row;
  }
  sums >>= 2 * kWeightBits;
  // Only the cubic overshoots.
  for (int c = 0; c < kChannels; ++c) out[c] = kTaps == 2 ? sums[c] : saturated(sums[c]);
}

template <int kTaps>
void interpolate(Picture source, Canvas canvas, const Matrix& matrix, const uint8_t* fill) {
  if (shifts_by_whole_pixels(matrix)) return copy_shifted<kChannels>(source, canvas, matrix, fill);
  // Back to the first tap, and on by half a step of the weights, which rounds them.
  constexpr int64_t kOffset = -(int64_t{kTaps - 1} << (kPlaceBits - 1)) + (1 << (kPlaceBits - kWeightBits - 1));
  for_each_place<kChannels>(canvas, matrix, kOffset, [=](int64_t x, int64_t y, uint8_t* out) {
    const int64_t left = x >> kPlaceBits, top = y >> kPlaceBits;
    if (left >= 0 && top >= 0 && left + kTaps < source.width && top + kTaps <= source.height) {
      const uint8_t* corner = source.data + top * source.stride + left * kChannels;
      mix<kTaps>(x, y, [=](int i, int j) { return lanes_from_word(corner + j * source.stride + i * kChannels); }, out);
    } else if (left > -kTaps && top > -kTaps && left < source.width && top < source.height) {
      const auto near = [=](int i, int j) { return lanes_of(pixel_or<kChannels>(fill, source, left + i, top + j)); };
      mix<kTaps>(x, y, near, out);
    } else {
      std::memcpy(out, fill, kChannels);
    }
  });
}

}  // namespace

void warp_nearest(Picture source, Canvas canvas, const Matrix& matrix, Bytes fill) {
  switch (fill.size) {
    case 1:
      return copy_nearest<1>(source, canvas, matrix, fill.data);
    case 2:
      return copy_nearest<2>(source, canvas, matrix, fill.data);
    case 3:
      return copy_nearest<3>(source, canvas, matrix, fill.data);
    case 4:
      return copy_nearest<4>(source, canvas, matrix, fill.data);
    case 8:
      return copy_nearest<8>(source, canvas, matrix, fill.data);
  }
  throw std::invalid_argument("a pixel has 1, 2, 3, 4 or 8 bytes");
}

void warp_bilinear(Picture source, Canvas canvas, const Matrix& matrix, const uint8_t* fill,
                   Instructions instructions) {
  vectorized(instructions, [=] { interpolate<2>(source, canvas, matrix, fill); });
}

void warp_bicubic(Picture source, Canvas canvas, const Matrix& matrix, const uint8_t* fill, Instructions instructions) {
  vectorized(instructions, [=] { interpolate<4>(source, canvas, matrix, fill); });
}

}  // namespace feedline
