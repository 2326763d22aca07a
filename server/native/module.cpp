// The Python face of the native kernel, described in kernels/_native.pyi. Arguments are checked and copied while the
// GIL is held, and all the work is done without it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <climits>

#include "render.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace feedline {
namespace {

template <class Item, nb::ssize_t... kShape>
using Array = nb::ndarray<Item, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;
template <class Byte>
using Pixels = Array<Byte, -1, -1, kChannels>;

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

template <class Work>
Fault fault_of(Work work) {
  try {
    work(this_threads_renderer());
    return std::nullopt;
  } catch (const BadSample& bad) {
    return std::make_tuple(bad.reason, bad.what());
  }
}

std::vector<Fault> render_jpegs(const std::vector<nb::bytes>& files, const std::vector<int>& orientations,
                                const Array<const int32_t, -1, -1, kPassWidth>& passes,
                                const std::vector<Pixels<uint8_t>>& out, bool vector_resize, bool own_huffman) {
  if (orientations.size() != files.size() || passes.shape(0) != files.size() || out.size() != files.size()) {
    throw std::invalid_argument("files, orientations, passes and outputs must be equally many");
  }
  struct Job {
    Bytes file;
    Orientation orientation;
    Recipe recipe;
  };
  std::vector<Job> jobs;
  const size_t count = passes.shape(1);
  for (size_t i = 0; i < files.size(); ++i) {
    jobs.push_back({bytes_of(files[i]), Orientation(orientations[i]),
                    Recipe(passes.data() + i * count * kPassWidth, count, view_of(out[i]))});
  }

  const nb::gil_scoped_release unlocked;
  std::vector<Fault> faults;
  for (const Job& job : jobs) {
    faults.push_back(fault_of([&](Renderer& renderer) {
      renderer.render_jpeg(job.file, job.orientation, job.recipe, {vector_resize, own_huffman});
    }));
  }
  return faults;
}

Fault render_pixels(const Pixels<const uint8_t>& pixels, const Array<const int32_t, -1, kPassWidth>& passes,
                    const Pixels<uint8_t>& out, bool vector_resize) {
  const Picture picture = view_of(pixels);
  const Recipe recipe(passes.data(), passes.shape(0), view_of(out));
  const nb::gil_scoped_release unlocked;
  return fault_of([&](Renderer& renderer) { renderer.render_pixels(picture, recipe, {vector_resize}); });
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
  module.attr("RESAMPLER") = feedline::fastest_resampler().name;
  module.def("render_jpegs", feedline::render_jpegs, "files"_a, "orientations"_a, "passes"_a.noconvert(),
             "out"_a.noconvert(), nb::kw_only(), "vector_resize"_a = true, "own_huffman"_a = true);
  module.def("render_pixels", feedline::render_pixels, "pixels"_a, "passes"_a.noconvert(), "out"_a.noconvert(),
             nb::kw_only(), "vector_resize"_a = true);
  module.def("verify_jpeg", feedline::verify_jpeg, "data"_a);
}
