#include "yuv.h"

#include <algorithm>
#include <cmath>

#include "vectorized.h"

namespace feedline {
namespace {

constexpr int kChromaScale = 16;  // Each axis weighs its two samples in quarters.

// Whole numbers, so that all processors give the same bytes.
struct Matrix {
  int shift, black, grey, luma, red_by_cr, green_by_cb, green_by_cr, blue_by_cb;

  explicit Matrix(const YuvFrame& frame) {
    const int step = 1 << (frame.depth - 8), most = (1 << frame.depth) - 1;
    shift = 9 + frame.depth;
    black = frame.full_range ? 0 : 16 * step;
    grey = 128 * step * kChromaScale;
    const double one = 255.0 * (1 << shift), kr = frame.red_share, kb = frame.blue_share, kg = 1 - kr - kb;
    const double chroma = 2 * one / kChromaScale / (frame.full_range ? most : 224 * step);
    const auto whole = [](double value) { return static_cast<int>(std::lround(value)); };
    luma = whole(one / (frame.full_range ? most : 219 * step));
    red_by_cr = whole(chroma * (1 - kr));
    blue_by_cb = whole(chroma * (1 - kb));
    green_by_cb = whole(chroma * (1 - kb) * kb / kg);
    green_by_cr = whole(chroma * (1 - kr) * kr / kg);
  }
};

template <class Sample>
const Sample* row_of(const YuvFrame& frame, int plane, int y) {
  return reinterpret_cast<const Sample*>(frame.planes[plane] + y * frame.strides[plane]);
}

// The chroma of some pixels in row `y`, times kChromaScale. Both buffers have room for four more than the pixels.
template <class Sample>
const uint16_t* chroma_of(const YuvFrame& frame, int plane, int y, Span columns, uint16_t* __restrict blended,
                          uint16_t* __restrict stretched) {
  const int quarters = frame.down.halved ? 2 * y - frame.down.site : 4 * y, last = frame.down.samples(frame.height) - 1;
  const Sample* upper = row_of<Sample>(frame, plane, std::clamp(quarters >> 2, 0, last));
  const Sample* lower = row_of<Sample>(frame, plane, std::clamp((quarters >> 2) + 1, 0, last));
  const uint16_t below = quarters & 3, above = 4 - below;
  const auto blend = [=](ptrdiff_t x) { return static_cast<uint16_t>(above * upper[x] + below * lower[x]); };
  if (!frame.across.halved) {
    for (ptrdiff_t x = 0; x < columns.size; ++x) stretched[x] = 4 * blend(columns.start + x);
    return stretched;
  }
  const ptrdiff_t first = columns.start / 2, count = (columns.end() + 1) / 2 - first;
  blended[0] = blend(std::max<ptrdiff_t>(first - 1, 0));
  for (ptrdiff_t x = 0; x < count; ++x) blended[x + 1] = blend(first + x);
  blended[count + 1] = blend(std::min<ptrdiff_t>(first + count, frame.across.samples(frame.width) - 1));
  const uint16_t site = frame.across.site;
  for (ptrdiff_t x = 0; x < count; ++x) {
    stretched[2 * x] = site * blended[x] + (4 - site) * blended[x + 1];
    stretched[2 * x + 1] = (2 + site) * blended[x + 1] + (2 - site) * blended[x + 2];
  }
  return stretched + columns.start % 2;
}

template <class Sample>
void row_to_rgb(const Sample* luma, const uint16_t* cb, const uint16_t* cr, ptrdiff_t count, const Matrix matrix,
                uint8_t* __restrict out) {
  const auto byte = [=](int value) { return static_cast<uint8_t>(std::min(std::max(value >> matrix.shift, 0), 255)); };
  const int offset = (1 << (matrix.shift - 1)) - matrix.black * matrix.luma;
  for (ptrdiff_t x = 0; x < count; ++x) {
    const int light = luma[x] * matrix.luma + offset, blue = cb[x] - matrix.grey, red = cr[x] - matrix.grey;
    out[kChannels * x] = byte(light + red * matrix.red_by_cr);
    out[kChannels * x + 1] = byte(light - blue * matrix.green_by_cb - red * matrix.green_by_cr);
    out[kChannels * x + 2] = byte(light + blue * matrix.blue_by_cb);
  }
}

template <class Sample>
void convert(const YuvFrame& frame, Region region, Canvas out) {
  const Matrix matrix(frame);
  const ptrdiff_t room = ptrdiff_t{out.width} + 4;
  std::vector<uint16_t> lines(3 * room);
  uint16_t* const blended = lines.data();
  for (int row = 0; row < out.height; ++row) {
    const int y = region.rows.start + row;
    const uint16_t* cb = chroma_of<Sample>(frame, 1, y, region.columns, blended, blended + room);
    const uint16_t* cr = chroma_of<Sample>(frame, 2, y, region.columns, blended, blended + 2 * room);
    row_to_rgb(row_of<Sample>(frame, 0, y) + region.columns.start, cb, cr, out.width, matrix, out.row(row));
  }
}

}  // namespace

Picture YuvFrame::pixels(Region region, Scratch& scratch, Instructions instructions) const {
  const Canvas out = scratch.canvas(region.rows.size, region.columns.size);
  vectorized(instructions,
             [&] { depth > 8 ? convert<uint16_t>(*this, region, out) : convert<uint8_t>(*this, region, out); });
  return finished(out);
}

}  // namespace feedline
