// The Python face of the native kernel, described in kernels/_native.pyi. Arguments are checked and copied while the
// GIL is held, and all the work is done without it.
#include "arguments.h"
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
                                                 const Passes& passes, const std::vector<Pixels<uint8_t>>& out,
                                                 bool avx2, bool own_huffman) {
  const std::vector<Recipe> recipes = recipes_of(passes, out);
  const std::vector<JpegSource> sources = sources_of(files, orientations, reductions, seek_indexes, recipes);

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
  feedline::add_gpu(module);
}
