#include "planes.h"

namespace feedline {
namespace {

// libjpeg-turbo's vector code reads whole vectors, from aligned rows.
constexpr int kAlignment = 32;

size_t aligned(int size) { return static_cast<size_t>(divide_up(size, kAlignment)) * kAlignment; }

}  // namespace

Planes::Planes(jpeg_decompress_struct& info, const Footprint& footprint, Scratch& scratch, Instructions instructions)
    : info_(info),
      loops_(loops_for(instructions)),
      paired_(loops_.inverse_dct && info.scale_denom == 1),
      window_(footprint.window),
      region_(footprint.region),
      planes_(info.comps_in_scan) {
  const int width = footprint.planes[0].columns * footprint.planes[0].stretch.across;
  const size_t stretched_size = aligned(width) + 2 * kSpareSamples;

  size_t size = kAlignment + kSpareSamples;
  for (size_t i = 0; i < planes_.size(); ++i) {
    Plane& plane = planes_[i];
    const jpeg_component_info& component = *(plane.component = info.cur_comp_info[i]);
    const BlockLayout& places = layout();
    for (int k = 0; k < 64; ++k) plane.quantizers[places[k]] = static_cast<int16_t>(component.quant_table->quantval[k]);
    plane.shape = footprint.planes[i];
    size += stretched_size + plane.shape.rows * aligned(plane.shape.columns);
  }
  uint8_t* next = scratch.bytes(size);
  next += -reinterpret_cast<uintptr_t>(next) % kAlignment;
  for (Plane& plane : planes_) {
    plane.stretched = std::exchange(next, next + stretched_size);
    plane.rows.resize(plane.shape.rows);
    for (JSAMPROW& row : plane.rows) row = std::exchange(next, next + aligned(plane.shape.columns));
  }
}

const BlockLayout& Planes::layout() const { return paired_ ? kPairedLayout : kRowByRow; }

void Planes::take(int row, Span columns, Block* blocks) {
  const int skipped = std::max(window_.columns.start - columns.start, 0);
  const int first = columns.start + skipped - window_.columns.start, count = columns.size - skipped;
  if (count <= 0) return;
  const int step = info_.blocks_in_MCU;
  blocks += skipped * step;
  for (Plane& plane : planes_) {
    const int height = plane.shape.blocks_down, width = plane.shape.blocks_across, side = plane.shape.side;
    for (int y = 0; y < height; ++y) {
      const JSAMPARRAY rows = &plane.rows[((row - window_.rows.start) * height + y) * side];
      for (int x = 0; x < width; ++x, ++blocks) {
        const int column = (first * width + x) * side;
        if (paired_) {
          const BlockRun run{blocks, count, step, rows[0] + column, width * side, rows[1] - rows[0]};
          if (loops_.inverse_dct(run, plane.quantizers)) continue;
        }
        for (int i = 0; i < count; ++i) {
          transform_with_libjpeg(plane, blocks[i * step], rows, column + i * width * side);
        }
      }
    }
  }
}

void Planes::transform_with_libjpeg(const Plane& plane, Block& block, JSAMPARRAY rows, int column) {
  alignas(32) Block row_by_row;
  for (int i = 0; paired_ && i < 64; ++i) row_by_row[i] = block[kPairedLayout[i]];
  info_.idct->inverse_DCT[plane.component->component_index](&info_, plane.component, paired_ ? row_by_row : block, rows,
                                                            static_cast<JDIMENSION>(column));
}

JSAMPROW Planes::row_of(const Plane& plane, int y) {
  const Stretch stretch = plane.shape.stretch;
  if (stretch.across == 1 && !stretch.smooth) return plane.rows[stretch.down == 1 ? y : y / stretch.down];
  const int near = y / stretch.down, far = stretch.smooth ? plane.shape.far_row(y) : near;
  loops_.upsample(stretch, {plane.rows[near], plane.rows[far], y % 2 == 1, plane.shape.width}, plane.stretched);
  return plane.stretched;
}

Picture Planes::pixels(Span rows, Scratch& scratch) {
  const Canvas out = unaligned_rows(scratch, rows.size, region_.columns.end() + kSpareSamples, kChannels);
  info_.output_width = static_cast<JDIMENSION>(region_.columns.end());  // How much libjpeg converts of a row.
  const bool ours = loops_.to_rgb && info_.jpeg_color_space == JCS_YCbCr;
  const auto [left, width] = region_.columns;
  JSAMPROW samples[kChannels];
  JSAMPARRAY components[] = {&samples[0], &samples[1], &samples[2]};
  for (int y = 0; y < rows.size; ++y) {
    for (const Plane& plane : planes_) {
      samples[plane.component->component_index] = row_of(plane, region_.rows.start + rows.start + y);
    }
    JSAMPROW target = out.row(y);
    if (ours) {
      loops_.to_rgb(samples[0] + left, samples[1] + left, samples[2] + left, width, target + left * kChannels);
    } else {
      info_.cconvert->color_convert(&info_, components, 0, &target, 1);
    }
  }
  return finished(out).cut({{0, rows.size}, region_.columns});
}

}  // namespace feedline
