#include "footprint.h"

#include <algorithm>

namespace feedline {
namespace {

Span mcus_under(Span pixels, int margin, int picture_side, int mcu_side) {
  const int first = std::max(pixels.start - margin, 0) / mcu_side;
  return {first, divide_up(std::min(pixels.end() + margin, picture_side), mcu_side) - first};
}

}  // namespace

Footprint::Footprint(const jpeg_decompress_struct& info, Region wanted) {
  const int count = info.comps_in_scan, side = DCTSIZE / static_cast<int>(info.scale_denom);
  const int mcu_height = side * (count == 1 ? 1 : info.max_v_samp_factor);
  const int mcu_width = side * (count == 1 ? 1 : info.max_h_samp_factor);
  bool blends_rows = false, blends_columns = false;
  for (int i = 0; i < count; ++i) {
    const jpeg_component_info& component = *info.cur_comp_info[i];
    PlaneShape& plane = planes[i];
    plane.side = block_side(component);
    plane.blocks_down = component.MCU_height;
    plane.blocks_across = component.MCU_width;
    const int across = mcu_width / (plane.blocks_across * plane.side);
    const int down = mcu_height / (plane.blocks_down * plane.side);
    const bool smooth = side > 1 && down <= 2 && (across == 2 ? component.downsampled_width > 2 : across * down == 2);
    plane.stretch = {across, down, smooth};
    blends_rows |= smooth && down == 2;
    blends_columns |= smooth && across == 2;
  }

  window = {mcus_under(wanted.rows, blends_rows, static_cast<int>(info.output_height), mcu_height),
            mcus_under(wanted.columns, blends_columns, static_cast<int>(info.output_width), mcu_width)};
  const int top = window.rows.start * mcu_height, left = window.columns.start * mcu_width;
  region = {{wanted.rows.start - top, wanted.rows.size}, {wanted.columns.start - left, wanted.columns.size}};
  for (int i = 0; i < count; ++i) {
    const jpeg_component_info& component = *info.cur_comp_info[i];
    PlaneShape& plane = planes[i];
    plane.rows = window.rows.size * mcu_height / plane.stretch.down;
    plane.columns = window.columns.size * mcu_width / plane.stretch.across;
    plane.height = std::min(plane.rows, static_cast<int>(component.downsampled_height) - top / plane.stretch.down);
    plane.width = std::min(plane.columns, static_cast<int>(component.downsampled_width) - left / plane.stretch.across);
  }
}

}  // namespace feedline
