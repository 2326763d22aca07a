#include "painter.h"

#include <array>
#include <cmath>
#include <cstring>

#include "colour.h"
#include "convolve.h"
#include "warp.h"

namespace feedline {
namespace {

constexpr double kMaxFactor = 256;
constexpr double kMaxEntry = int64_t{1} << 38;

// Reads an operation's numbers in turn, and checks each.
class Arguments {
 public:
  explicit Arguments(const double* numbers) : next_(numbers) {}

  double number(double least, double greatest) {
    if (!(*next_ >= least && *next_ <= greatest)) throw std::invalid_argument("an operation is out of range");
    return *next_++;
  }

  int64_t fixed(double least, double greatest, int bits) {
    return static_cast<int64_t>(std::floor(std::ldexp(number(least, greatest), bits) + 0.5));
  }

  int whole(int least, int greatest) { return static_cast<int>(number(least, greatest)); }
  Kind kind() { return static_cast<Kind>(whole(0, static_cast<int>(Kind::kNoise))); }
  int factor(double greatest = kMaxFactor) { return static_cast<int>(fixed(0, greatest, kFactorBits)); }

  std::array<uint8_t, kChannels> colour() {
    std::array<uint8_t, kChannels> colour;
    for (uint8_t& level : colour) level = static_cast<uint8_t>(whole(0, 255));
    return colour;
  }

  // With the size that it is meant for.
  Matrix matrix(Canvas canvas) {
    Matrix matrix;
    for (int64_t& entry : matrix.x) entry = fixed(-kMaxEntry, kMaxEntry, kMatrixBits);
    for (int64_t& entry : matrix.y) entry = fixed(-kMaxEntry, kMaxEntry, kMatrixBits);
    for (const int size : {canvas.height, canvas.width}) whole(size, size);
    return matrix;
  }

  Canvas window(Canvas canvas) {
    const int top = whole(0, canvas.height), left = whole(0, canvas.width);
    const int height = whole(0, canvas.height - top), width = whole(0, canvas.width - left);
    return height && width ? canvas.cut({{top, height}, {left, width}}) : Canvas{};
  }

 private:
  const double* next_;
};

size_t bytes_in(Picture picture) { return static_cast<size_t>(picture.height * picture.stride); }

void erase(Canvas window, std::array<uint8_t, kChannels> colour) {
  for (int x = 0; x < window.width; ++x) std::memcpy(window.data + ptrdiff_t{x} * kChannels, colour.data(), kChannels);
  for (int y = 1; y < window.height; ++y) std::memcpy(window.row(y), window.data, window.row_bytes());
}

// A Weyl sequence through MurmurHash3's finalizer, whose last step would not reach the bits that are used.
void fill_with_noise(Canvas window, uint32_t state) {
  const ptrdiff_t count = window.row_bytes();
  for (int y = 0; y < window.height; ++y) {
    uint8_t* const row = window.row(y);
    for (ptrdiff_t i = 0; i < count; ++i, state += 0x9E3779B9) {
      const uint32_t mixed = (state ^ state >> 16) * 0x85EBCA6B;
      row[i] = static_cast<uint8_t>((mixed ^ mixed >> 13) * 0xC2B2AE35 >> 24);
    }
  }
}

void warp(Picture source, Canvas canvas, Arguments arguments, Instructions instructions) {
  const Matrix matrix = arguments.matrix(canvas);
  const auto fill = arguments.colour();
  switch (arguments.whole(1, 4)) {
    case 1:
      return warp_nearest(source, canvas, matrix, {fill.data(), fill.size()});
    case 2:
      return warp_bilinear(source, canvas, matrix, fill.data(), instructions);
    default:
      return warp_bicubic(source, canvas, matrix, fill.data(), instructions);
  }
}

}  // namespace

// `apply(kind, arguments, picture)` finds `picture` in the canvas, unless it is the first and a warp.
template <class Apply>
void Painter::run(Picture source, Operations operations, Canvas canvas, Apply apply) {
  if (operations.count == 0 || Arguments(operations.numbers).kind() != Kind::kWarp) {
    if (source.height != canvas.height || source.width != canvas.width) {
      throw std::invalid_argument("only a warp that comes first can change a picture's size");
    }
    if (source.data != canvas.data) std::memcpy(canvas.data, source.data, bytes_in(source));
    source = finished(canvas);
  }
  for (size_t i = 0; i < operations.count; ++i, source = finished(canvas)) {
    Arguments arguments(operations.numbers + i * kOperationWidth);
    const Kind kind = arguments.kind();
    apply(kind, arguments, source);
  }
  copy_.trim();
}

Picture Painter::apart_from(Canvas canvas, Picture picture) {
  if (picture.data != canvas.data) return picture;
  picture.data = static_cast<uint8_t*>(std::memcpy(copy_.bytes(bytes_in(picture)), picture.data, bytes_in(picture)));
  return picture;
}

void Painter::paint(Picture source, Operations operations, Canvas canvas, Instructions instructions) {
  run(source, operations, canvas, [&](Kind kind, Arguments arguments, Picture picture) {
    switch (kind) {
      case Kind::kNothing:
        return;
      case Kind::kBrightness:
        return adjust_brightness(canvas, arguments.factor(), instructions);
      case Kind::kContrast:
        return adjust_contrast(canvas, arguments.factor(), instructions);
      case Kind::kSaturation:
        return adjust_saturation(canvas, arguments.factor(), instructions);
      case Kind::kHue:
        return turn_hue(canvas, arguments.factor(6), instructions);
      case Kind::kSharpness:
        return adjust_sharpness(apart_from(canvas, picture), canvas, arguments.factor(), instructions);
      case Kind::kPosterize:
        return posterize(canvas, arguments.whole(0, 8), instructions);
      case Kind::kSolarize:
        return solarize(canvas, arguments.whole(0, 256), instructions);
      case Kind::kAutocontrast:
        return autocontrast(canvas);
      case Kind::kEqualize:
        return equalize(canvas);
      case Kind::kBlur: {
        const double sigma = arguments.number(1e-3, 1e6);
        const int across = arguments.whole(0, kMaxBlurRadius), down = arguments.whole(0, kMaxBlurRadius);
        return blur(apart_from(canvas, picture), canvas, sigma, across, down, instructions);
      }
      case Kind::kWarp:
        return warp(apart_from(canvas, picture), canvas, arguments, instructions);
      case Kind::kErase: {
        const Canvas window = arguments.window(canvas);
        return erase(window, arguments.colour());
      }
      case Kind::kNoise: {
        const Canvas window = arguments.window(canvas);
        return fill_with_noise(window, static_cast<uint32_t>(arguments.number(0, UINT32_MAX)));
      }
    }
  });
}

void Painter::move(Picture source, Operations operations, Canvas canvas, Bytes fill) {
  run(source, operations, canvas, [&](Kind kind, Arguments arguments, Picture picture) {
    if (kind == Kind::kWarp) warp_nearest(apart_from(canvas, picture), canvas, arguments.matrix(canvas), fill);
  });
}

}  // namespace feedline
