// From blocks of coefficients to RGB, for one region of a JPEG. The IDCT and the colour conversion are
// libjpeg-turbo's wherever ours do not apply.
#pragma once

#include <vector>

#include "decoder.h"
#include "footprint.h"
#include "pixel_loops.h"

namespace feedline {

class Planes final : public BlockSink {
 public:
  // `info` has started to decompress one scan of 1 or 3 components to RGB, and must outlive this.
  Planes(jpeg_decompress_struct& info, const Footprint& footprint, Scratch& scratch, Instructions instructions);

  const BlockLayout& layout() const override;
  void take(int row, Span columns, Block* blocks) override;

  // Some of the region's rows, once the whole window has been taken.
  Picture pixels(Span rows, Scratch& scratch);

 private:
  // One component's samples under the window.
  struct Plane {
    alignas(32) Block quantizers;  // In the layout of the blocks.
    jpeg_component_info* component;
    PlaneShape shape;
    std::vector<JSAMPROW> rows;
    JSAMPROW stretched;  // Room for one row of pixels.
  };

  void transform_with_libjpeg(const Plane& plane, Block& block, JSAMPARRAY rows, int column);
  JSAMPROW row_of(const Plane& plane, int y);

  jpeg_decompress_struct& info_;
  const PixelLoops& loops_;
  bool paired_;  // Whether blocks come in the layout for our own IDCT.
  Region window_;
  Region region_;  // From the window's corner.
  std::vector<Plane> planes_;  // In the order of the scan.
};

}  // namespace feedline
