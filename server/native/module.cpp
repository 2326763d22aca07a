// The Python face of the native kernel, described in kernels/_native.pyi. Arguments are checked and copied while the
// GIL is held, and all the work is done without it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <climits>

#include "header.h"
#include "painter_module.h"
#include "render.h"
#include "seek_index.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace feedline {
namespace {

template <class Item, nb::ssize_t... kShape>
using Array = nb::ndarray<Item, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;
template <class Byte>
using Pixels = Array<Byte, -1, -1, kChannels>;
using Passes = Array<const int32_t, -1, -1, kPassWidth>;

using Fault = std::optional<std::tuple<std::string, std::string>>;

// On the heap, to keep its tables out of the thread-local block of threads that never render.
Renderer& this_threads_renderer() {
  thread_local const auto renderer = std::make_unique<Renderer>();
  return *renderer;
}

template <class Byte>
View<Byte> view_of(const Pixels<Byte>& array) {
  if (array.shape(0) > INT_MAX || array.shape(1) > INT_MAX) throw std::invalid_argument("a picture is too large");
  const int height = static_cast<int>(array.shape(0)), width = static_cast<int>(array.shape(1));
  return {array.data(), height, width, ptrdiff_t{width} * kChannels};
}

Bytes bytes_of(const nb::bytes& file) { return {reinterpret_cast<const uint8_t*>(file.c_str()), file.size()}; }

std::vector<Bytes> bytes_of(const std::vector<nb::bytes>& files) {
  std::vector<Bytes> contents;
  for (const nb::bytes& file : files) contents.push_back(bytes_of(file));
  return contents;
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

template <class... Sizes>
void check_equally_many(size_t count, Sizes... others) {
  if (((others != count) || ...)) throw std::invalid_argument("the arguments must each have one entry for every image");
}

std::vector<Recipe> recipes_of(const Passes& passes, const std::vector<Pixels<uint8_t>>& out) {
  check_equally_many(passes.shape(0), out.size());
  std::vector<Recipe> recipes;
  const size_t count = passes.shape(1);
  for (size_t i = 0; i < out.size(); ++i) {
    recipes.emplace_back(passes.data() + i * count * kPassWidth, count, view_of(out[i]));
  }
  return recipes;
}

std::tuple<std::vector<Fault>, int> render_jpegs(const std::vector<nb::bytes>& files,
                                                 const std::vector<int>& orientations,
                                                 const std::vector<int>& reductions,
                                                 const std::vector<std::optional<nb::bytes>>& seek_indexes,
                                                 const Passes& passes, const std::vector<Pixels<uint8_t>>& out,
                                                 bool avx2, bool own_huffman) {
  check_equally_many(out.size(), files.size(), orientations.size(), reductions.size(), seek_indexes.size());
  const std::vector<Recipe> recipes = recipes_of(passes, out);
  std::vector<JpegSource> sources;
  for (size_t i = 0; i < files.size(); ++i) {
    recipes[i].check_reduction(reductions[i]);
    sources.push_back({bytes_of(files[i]), Orientation(orientations[i]), reductions[i],
                       seek_indexes[i] ? bytes_of(*seek_indexes[i]) : Bytes{}});
  }

  const nb::gil_scoped_release unlocked;
  std::vector<Fault> faults;
  int indexed = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    faults.push_back(fault_of(
        [&](Renderer& renderer) { indexed += renderer.render_jpeg(sources[i], recipes[i], {avx2, own_huffman}); }));
  }
  return {std::move(faults), indexed};
}

std::vector<Fault> render_pixels(const std::vector<Pixels<const uint8_t>>& pixels, const Passes& passes,
                                 const std::vector<Pixels<uint8_t>>& out, bool avx2) {
  check_equally_many(out.size(), pixels.size());
  const std::vector<Recipe> recipes = recipes_of(passes, out);
  std::vector<Picture> pictures;
  for (const auto& array : pixels) {
    if (array.size() == 0) throw std::invalid_argument("a picture cannot be empty");
    pictures.push_back(view_of(array));
  }

  const nb::gil_scoped_release unlocked;
  std::vector<Fault> faults;
  for (size_t i = 0; i < pictures.size(); ++i) {
    faults.push_back(fault_of([&](Renderer& renderer) { renderer.render_pixels(pictures[i], recipes[i], {avx2}); }));
  }
  return faults;
}

std::vector<std::optional<nb::bytes>> index_jpegs(const std::vector<nb::bytes>& files) {
  const std::vector<Bytes> contents = bytes_of(files);
  std::vector<std::vector<uint8_t>> made(files.size());
  {
    const nb::gil_scoped_release unlocked;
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
std::vector<std::optional<std::tuple<int, int, int, bool>>> read_jpeg_headers(const std::vector<nb::bytes>& files) {
  std::vector<std::optional<std::tuple<int, int, int, bool>>> headers(files.size());
  for (size_t i = 0; i < files.size(); ++i) {
    if (const auto header = read_plain_header(bytes_of(files[i]))) {
      headers[i] = {header->height, header->width, header->orientation, header->multi_scan};
    }
  }
  return headers;
}

Fault verify_jpeg(const nb::bytes& data) {
  const Bytes file = bytes_of(data);
  const nb::gil_scoped_release unlocked;
  return fault_of([&](Renderer& renderer) { renderer.verify_jpeg(file); });
}

}  // namespace
}  // namespace feedline

// An output is never converted: the pixels would go into a copy.
NB_MODULE(_native, module) {
  module.attr("RESAMPLER") = feedline::resampler_for(feedline::best_instructions()).name;
  module.attr("SEEK_INDEX_VERSION") = feedline::kSeekIndexVersion;
  module.def("read_jpeg_headers", feedline::read_jpeg_headers, "files"_a);
  module.def("index_jpegs", feedline::index_jpegs, "files"_a);
  module.def("render_jpegs", feedline::render_jpegs, "files"_a, "orientations"_a, "reductions"_a, "seek_indexes"_a,
             "passes"_a.noconvert(), "out"_a.noconvert(), nb::kw_only(), "avx2"_a = true, "own_huffman"_a = true);
  module.def("render_pixels", feedline::render_pixels, "pixels"_a.noconvert(), "passes"_a.noconvert(),
             "out"_a.noconvert(), nb::kw_only(), "avx2"_a = true);
  module.def("verify_jpeg", feedline::verify_jpeg, "data"_a);
  feedline::add_painter(module);
}
