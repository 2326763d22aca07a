// PixelLoops::inverse_dct, in the operations of avx2.h. A block takes two lanes.
#pragma once

#include "../pixel_loops.h"

namespace feedline {
namespace {

constexpr int kBlocksAtOnce = kLanes / 2;

// Eight transforms of one dimension. libjpeg's butterflies never round, so they can be multiplied out to these weights.
template <int kShift, int kLevel>
FEEDLINE_INLINE void transform(const Vector (&in)[4], Vector (&out)[8]) {
  const Vector in04 = in[0], in26 = in[1], in13 = in[2], in57 = in[3];
  const Vector offset = repeat32((2 * kLevel + 1) << (kShift - 1));
  const Vector sum = add_weighed16(offset, in04, pair16(8192, 8192)), outer = weigh16(in26, pair16(10703, 4433));
  const Vector rest = add_weighed16(offset, in04, pair16(8192, -8192)), inner = weigh16(in26, pair16(4433, -10704));
  const Vector even[] = {add32(sum, outer), add32(rest, inner), subtract32(rest, inner), subtract32(sum, outer)};
  const Vector odd[] = {add_weighed16(weigh16(in13, pair16(11363, 9633)), in57, pair16(6437, 2260)),
                        add_weighed16(weigh16(in13, pair16(9633, -2259)), in57, pair16(-11362, -6436)),
                        add_weighed16(weigh16(in13, pair16(6437, -11362)), in57, pair16(2261, 9633)),
                        add_weighed16(weigh16(in13, pair16(2260, -6436)), in57, pair16(9633, -11363))};
  for (int i = 0; i < 4; ++i) {
    out[i] = shift_down32<kShift>(add32(even[i], odd[i]));
    out[7 - i] = shift_down32<kShift>(subtract32(even[i], odd[i]));
  }
}

// Four columns as bytes, row by row.
FEEDLINE_INLINE Vector to_rows(const Vector* columns) {
  static constexpr int8_t kTransposed[] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return pick8(narrow16(narrow32(columns[0], columns[1]), narrow32(columns[2], columns[3])), repeat_lane(kTransposed));
}

// `out` has the places of each block's rows 0 and 4.
FEEDLINE_INLINE bool transform_blocks(const int16_t* const* blocks, const Vector* quantizers, uint8_t* const* out,
                                      ptrdiff_t stride) {
  Vector pairs[4], rows[8], columns[8];
  for (int i = 0; i < 4; ++i) pairs[i] = multiply16(load_lane_pairs(blocks, 16 * i), quantizers[i]);
  transform<11, 0>(pairs, rows);

  Vector signs = repeat32(0);  // Set by whatever needs more than 15 bits.
  for (int i = 0; i < 4; ++i) {
    pairs[i] = narrow32(rows[2 * i], rows[2 * i + 1]);
    signs = either(signs, add16(pairs[i], repeat32(pair16(1 << 14, 1 << 14))));
  }
  if (any_negative16(signs)) return false;

  const Vector top[] = {unzip32<0>(pairs[0], pairs[1]), unzip32<1>(pairs[0], pairs[1])};
  const Vector bottom[] = {unzip32<0>(pairs[2], pairs[3]), unzip32<1>(pairs[2], pairs[3])};
  for (int i = 0; i < 2; ++i) {
    pairs[i] = zip_lanes<0>(top[i], bottom[i]);
    pairs[i + 2] = zip_lanes<1>(top[i], bottom[i]);
  }
  transform<18, 128>(pairs, columns);

  const Vector left = to_rows(columns), right = to_rows(columns + 4);
  store_half_lanes(out, 0, stride, zip32<0>(left, right));
  store_half_lanes(out, 2 * stride, stride, zip32<1>(left, right));
  return true;
}

bool inverse_dct(const BlockRun& given, const Block& table) {
  const BlockRun run = given;  // The compiler cannot tell that no sample is written over the original.
  const int16_t* const tables[] = {table, table};
  Vector quantizers[4];
  for (int i = 0; i < 4; ++i) quantizers[i] = load_lane_pairs(tables, 16 * i);

  for (ptrdiff_t next = 0; next < run.count; next += kBlocksAtOnce) {
    const int16_t* blocks[kBlocksAtOnce];
    uint8_t* out[kLanes];
    for (int i = 0; i < kBlocksAtOnce; ++i) {
      const ptrdiff_t block = next + i < run.count ? next + i : next;  // An odd last one is done twice.
      blocks[i] = run.blocks[block * run.step];
      out[2 * i] = run.out + block * run.out_step;
      out[2 * i + 1] = out[2 * i] + 4 * run.stride;
    }
    if (!transform_blocks(blocks, quantizers, out, run.stride)) return false;
  }
  return true;
}

}  // namespace
}  // namespace feedline
