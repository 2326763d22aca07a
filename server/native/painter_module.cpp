// The Python face of the painter, described in kernels/_native.pyi. Each call takes a whole slice, without the GIL.
#include "painter_module.h"

#include "arguments.h"
#include "colour.h"
#include "painter.h"
#include "without_gil.h"

using namespace nb::literals;

namespace feedline {
namespace {

template <class Byte>
using Rasters = std::vector<Array<Byte, -1, -1, -1>>;  // Height, width, and the bytes of a pixel.
using AllOperations = Array<const double, -1, -1, kOperationWidth>;

template <class Byte>
std::vector<View<Byte>> views_of(const Rasters<Byte>& arrays, size_t count, size_t pixel_bytes) {
  if (arrays.size() != count) throw std::invalid_argument("the arguments must each have one entry for every picture");
  std::vector<View<Byte>> views;
  for (const auto& array : arrays) {
    const size_t height = array.shape(0), width = array.shape(1);
    if (array.shape(2) != pixel_bytes) throw std::invalid_argument("a picture's pixels are of the wrong size");
    if (array.size() == 0 || height * width > size_t{1} << 29) {
      throw std::invalid_argument("a picture is empty or too large");
    }
    views.push_back(
        {array.data(), static_cast<int>(height), static_cast<int>(width), static_cast<ptrdiff_t>(width * pixel_bytes)});
  }
  return views;
}

template <class Work>
void for_each_picture(const Rasters<const uint8_t>& pictures, const AllOperations& operations,
                      const Rasters<uint8_t>& out, size_t pixel_bytes, Work work) {
  const auto sources = views_of(pictures, operations.shape(0), pixel_bytes);
  const auto canvases = views_of(out, operations.shape(0), pixel_bytes);
  const size_t count = operations.shape(1);

  const WithoutGil unlocked;
  thread_local Painter painter;
  for (size_t i = 0; i < sources.size(); ++i) {
    work(painter, sources[i], Operations{operations.data() + i * count * kOperationWidth, count}, canvases[i]);
  }
}

void paint(const Rasters<const uint8_t>& images, const AllOperations& operations, const Rasters<uint8_t>& out,
           bool simd) {
  const Instructions instructions = instructions_with(simd);
  for_each_picture(images, operations, out, kChannels, [=](Painter& painter, Picture image, Operations own, Canvas to) {
    painter.paint(image, own, to, instructions);
  });
}

void move_masks(const Rasters<const uint8_t>& masks, const AllOperations& operations, const Rasters<uint8_t>& out,
                const nb::bytes& fill) {
  const Bytes pixel{reinterpret_cast<const uint8_t*>(fill.c_str()), fill.size()};
  for_each_picture(masks, operations, out, pixel.size, [=](Painter& painter, Picture mask, Operations own, Canvas to) {
    painter.move(mask, own, to, pixel);
  });
}

void look_up_images(const Rasters<const uint8_t>& images, const Array<const uint8_t, 256, -1, -1>& table,
                    const Rasters<uint8_t>& out) {
  if (table.shape(1) > kChannels || table.shape(2) > 8) throw std::invalid_argument("the table is too large");
  const Table items{table.data(), static_cast<int>(table.shape(1)), static_cast<int>(table.shape(2))};
  const auto sources = views_of(images, out.size(), kChannels);
  const auto canvases = views_of(out, out.size(), table.shape(1) * table.shape(2));

  const WithoutGil unlocked;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].height != canvases[i].height || sources[i].width != canvases[i].width) {
      throw std::invalid_argument("an output must have the size of its picture");
    }
    look_up(sources[i], items, canvases[i].data);
  }
}

}  // namespace

void add_painter(nb::module_ module) {
  module.def("paint", paint, "images"_a.noconvert(), "operations"_a.noconvert(), "out"_a.noconvert(), nb::kw_only(),
             "simd"_a = true);
  module.def("move_masks", move_masks, "masks"_a.noconvert(), "operations"_a.noconvert(), "out"_a.noconvert(),
             "fill"_a);
  module.def("look_up", look_up_images, "images"_a.noconvert(), "table"_a.noconvert(), "out"_a.noconvert());
}

}  // namespace feedline
