// The Python face of the native kernel, described in kernels/_native.pyi. Arguments are checked and copied while the
// GIL is held, and all the work is done without it.
#include "arguments.h"
#include "data/checked_bytes.h"
#include "gpu_module.h"
#include "header.h"
#include "painter_module.h"
#include "render.h"
#include "seek_index.h"

using namespace nb::literals;

namespace feedline {
namespace {

using Fault = std::optional<std::tuple<std::string, std::string>>;

// On the heap, to keep its tables out of the thread-local block of threads that never render.
Renderer& this_threads_renderer() {
  thread_local const auto renderer = std::make_unique<Renderer>();
  return *renderer;
}

template <class Work>
Fault fault_of(Work work) {
  try {
    work(this_threads_renderer());
    return std::nullopt;
  } catch (const BadSample& bad) {
    return std::make_tuple(bad.reason, bad.what());
  }
}

std::tuple<std::vector<Fault>, int> render_jpegs(const std::vector<nb::bytes>& files,
                                                 const std::vector<int>& orientations,
                                                 const std::vector<int>& reductions,
                                                 const std::vector<std::optional<nb::bytes>>& seek_indexes,
                                                 const Passes& passes, const Outputs& out,
                                                 bool simd, bool own_huffman) {
  const std::vector<Recipe> recipes = recipes_of(passes, out);
  const std::vector<JpegSource> sources = sources_of(files, orientations, reductions, seek_indexes, recipes);

  const WithoutGil unlocked;
  std::vector<Fault> faults;
  const FastPaths fast{instructions_with(simd), own_huffman};
  int indexed = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    faults.push_back(fault_of(
        [&](Renderer& renderer) { indexed += renderer.render_jpeg(sources[i], recipes[i], fast); }));
  }
  return {std::move(faults), indexed};
}

std::vector<Fault> render_pixels(const std::vector<Pixels<const uint8_t>>& pixels, const Passes& passes,
                                 const Outputs& out, bool simd) {
  const std::vector<Recipe> recipes = recipes_of(passes, out);
  check_equally_many(recipes.size(), pixels.size());
  std::vector<Picture> pictures;
  for (const auto& array : pixels) {
    if (array.size() == 0) throw std::invalid_argument("a picture cannot be empty");
    pictures.push_back(view_of(array));
  }

  const WithoutGil unlocked;
  std::vector<Fault> faults;
  const FastPaths fast{instructions_with(simd)};
  for (size_t i = 0; i < pictures.size(); ++i) {
    faults.push_back(fault_of([&](Renderer& renderer) { renderer.render_pixels(pictures[i], recipes[i], fast); }));
  }
  return faults;
}

// Each pair is (vertical, horizontal), except that `shares` are of red and blue.
Fault render_yuv(const std::vector<Array<const uint8_t, -1>>& planes, const std::vector<int>& strides,
                 std::tuple<int, int> size, int depth, std::tuple<bool, bool> halved, std::tuple<int, int> site,
                 std::tuple<double, double> shares, bool full_range, int orientation, const Passes& passes,
                 const Outputs& out, bool simd) {
  const std::vector<Recipe> recipes = recipes_of(passes, out);
  check_equally_many(1, recipes.size());
  check_equally_many(3, planes.size(), strides.size());
  const auto [height, width] = size;
  const auto [red, blue] = shares;
  const ChromaGrid down{std::get<0>(halved), std::get<0>(site)}, across{std::get<1>(halved), std::get<1>(site)};
  const bool has_sites = std::min(down.site, across.site) >= 0 && std::max(down.site, across.site) <= 2;
  if (height < 1 || width < 1 || depth < 8 || depth > YuvFrame::kMaxDepth || !has_sites ||
      !(red > 0 && blue > 0 && red + blue < 0.5)) {
    throw std::invalid_argument("no frame has that size, depth, site or matrix");
  }
  YuvFrame frame{{}, {}, height, width, depth, down, across, red, blue, full_range};
  for (size_t i = 0; i < 3; ++i) {
    const int64_t rows = i ? down.samples(height) : height;
    const int64_t row_bytes = int64_t{i ? across.samples(width) : width} * (depth > 8 ? 2 : 1);
    if (strides[i] < row_bytes || (rows - 1) * strides[i] + row_bytes > static_cast<int64_t>(planes[i].size())) {
      throw std::invalid_argument("a plane is too small for the frame");
    }
    frame.planes[i] = planes[i].data();
    frame.strides[i] = strides[i];
  }
  const Orientation turn(orientation);

  const WithoutGil unlocked;
  return fault_of([&](Renderer& renderer) { renderer.render_yuv(frame, turn, recipes[0], {instructions_with(simd)}); });
}

// Each row of `places` has a picture's sample, its offset there, its height and its width.
std::optional<std::vector<Fault>> render_deferred(const nb::capsule& capsule, Array<const int64_t, -1, 4> places,
                                                  const Passes& passes, const Outputs& out) {
  const std::vector<Recipe> recipes = recipes_of(passes, out);
  check_equally_many(recipes.size(), places.shape(0));
  auto* const bytes = static_cast<CheckedBytes*>(PyCapsule_GetPointer(capsule.ptr(), CheckedBytes::kCapsuleName));
  if (!bytes) throw nb::python_error();
  std::vector<Picture> shapes;
  for (size_t i = 0; i < recipes.size(); ++i) {
    if (places(i, 2) < 1 || places(i, 3) < 1) throw std::invalid_argument("a picture cannot be empty");
    shapes.push_back(view_at<const uint8_t>(nullptr, places(i, 2), places(i, 3)));
  }

  struct Damaged {};
  const WithoutGil unlocked;
  std::vector<Fault> faults;
  try {
    for (size_t i = 0; i < recipes.size(); ++i) {
      const Picture shape = shapes[i];
      const size_t sample = places(i, 0), offset = places(i, 1), stride = shape.stride;
      const auto rows_of = [&](Span rows) {
        const uint8_t* const copy = bytes->read(sample, offset + rows.start * stride, rows.size * stride);
        if (!copy) throw Damaged();
        return Picture{copy, rows.size, shape.width, shape.stride};
      };
      faults.push_back(fault_of(
          [&](Renderer& renderer) { renderer.render_rows(shape.height, shape.width, rows_of, recipes[i], {}); }));
    }
  } catch (Damaged) {
    return std::nullopt;
  }
  return faults;
}

std::vector<std::optional<nb::bytes>> index_jpegs(const std::vector<nb::bytes>& files) {
  const std::vector<Bytes> contents = bytes_of(files);
  std::vector<std::vector<uint8_t>> made(files.size());
  {
    const WithoutGil unlocked;
    for (size_t i = 0; i < made.size(); ++i) {
      fault_of([&](Renderer& renderer) { made[i] = renderer.index_jpeg(contents[i]); });
    }
  }
  std::vector<std::optional<nb::bytes>> indexes(made.size());
  for (size_t i = 0; i < made.size(); ++i) {
    if (!made[i].empty()) indexes[i] = nb::bytes(made[i].data(), made[i].size());
  }
  return indexes;
}

// With the GIL, as this takes less time than getting it back would.
std::vector<size_t> read_jpeg_headers(const std::vector<nb::bytes>& files, Array<int32_t, -1, 5> headers) {
  check_equally_many(files.size(), headers.shape(0));
  std::vector<size_t> unusual;
  for (size_t i = 0; i < files.size(); ++i) {
    if (const auto header = read_plain_header(bytes_of(files[i]))) {
      const int32_t row[] = {header->height, header->width, header->orientation, true, header->multi_scan};
      std::copy(std::begin(row), std::end(row), &headers(i, 0));
    } else {
      unusual.push_back(i);
    }
  }
  return unusual;
}

Fault verify_jpeg(const nb::bytes& data) {
  const Bytes file = bytes_of(data);
  const WithoutGil unlocked;
  return fault_of([&](Renderer& renderer) { renderer.verify_jpeg(file); });
}

}  // namespace
}  // namespace feedline

// An output is never converted: the pixels would go into a copy.
NB_MODULE(_native, module) {
  module.attr("INSTRUCTIONS") = feedline::loops_for(feedline::best_instructions()).name;
  module.attr("SEEK_INDEX_VERSION") = feedline::kSeekIndexVersion;
  module.def("read_jpeg_headers", feedline::read_jpeg_headers, "files"_a, "headers"_a.noconvert());
  module.def("index_jpegs", feedline::index_jpegs, "files"_a);
  module.def("render_jpegs", feedline::render_jpegs, "files"_a, "orientations"_a, "reductions"_a, "seek_indexes"_a,
             "passes"_a.noconvert(), "out"_a.noconvert(), nb::kw_only(), "simd"_a = true, "own_huffman"_a = true);
  module.def("render_pixels", feedline::render_pixels, "pixels"_a.noconvert(), "passes"_a.noconvert(),
             "out"_a.noconvert(), nb::kw_only(), "simd"_a = true);
  module.def("render_yuv", feedline::render_yuv, "planes"_a.noconvert(), "strides"_a, nb::kw_only(), "size"_a,
             "depth"_a, "halved"_a, "site"_a, "shares"_a, "full_range"_a, "orientation"_a, "passes"_a.noconvert(),
             "out"_a.noconvert(), "simd"_a = true);
  module.def("render_deferred", feedline::render_deferred, "checked_bytes"_a, "places"_a, "passes"_a.noconvert(),
             "out"_a.noconvert());
  module.def("verify_jpeg", feedline::verify_jpeg, "data"_a);
  feedline::add_painter(module);
  feedline::add_gpu(module);
}
