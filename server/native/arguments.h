// From Python's arguments to the kernel's own types. A caller's mistake throws std::invalid_argument.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <climits>

#include "recipe.h"
#include "without_gil.h"

namespace nb = nanobind;

namespace feedline {

template <class Item, nb::ssize_t... kShape>
using Array = nb::ndarray<Item, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;
template <class Byte>
using Pixels = Array<Byte, -1, -1, kChannels>;
using Passes = Array<const int32_t, -1, -1, kPassWidth>;

// The rows of a batch, or else an array for each picture.
using Outputs = std::variant<Array<uint8_t, -1, -1, -1, kChannels>, std::vector<Pixels<uint8_t>>>;

template <class Byte>
View<Byte> view_at(Byte* data, size_t height, size_t width) {
  if (height > INT_MAX || width > INT_MAX) throw std::invalid_argument("a picture is too large");
  return {data, static_cast<int>(height), static_cast<int>(width), static_cast<ptrdiff_t>(width) * kChannels};
}

template <class Byte>
View<Byte> view_of(const Pixels<Byte>& array) {
  return view_at(array.data(), array.shape(0), array.shape(1));
}

inline std::vector<Canvas> canvases_of(const Outputs& out) {
  std::vector<Canvas> canvases;
  if (const auto* rows = std::get_if<0>(&out)) {
    const size_t height = rows->shape(1), width = rows->shape(2);
    for (size_t i = 0; i < rows->shape(0); ++i) {
      canvases.push_back(view_at(rows->data() + i * height * width * kChannels, height, width));
    }
  } else {
    for (const auto& array : std::get<1>(out)) canvases.push_back(view_of(array));
  }
  return canvases;
}

inline Bytes bytes_of(const nb::bytes& file) { return {reinterpret_cast<const uint8_t*>(file.c_str()), file.size()}; }

inline std::vector<Bytes> bytes_of(const std::vector<nb::bytes>& files) {
  std::vector<Bytes> contents;
  for (const nb::bytes& file : files) contents.push_back(bytes_of(file));
  return contents;
}

template <class... Sizes>
void check_equally_many(size_t count, Sizes... others) {
  if (((others != count) || ...)) throw std::invalid_argument("the arguments must each have one entry for every image");
}

inline std::vector<Recipe> recipes_of(const Passes& passes, const Outputs& outputs) {
  const std::vector<Canvas> out = canvases_of(outputs);
  check_equally_many(passes.shape(0), out.size());
  std::vector<Recipe> recipes;
  const size_t count = passes.shape(1);
  for (size_t i = 0; i < out.size(); ++i) {
    recipes.emplace_back(passes.data() + i * count * kPassWidth, count, out[i]);
  }
  return recipes;
}

inline std::vector<JpegSource> sources_of(const std::vector<nb::bytes>& files, const std::vector<int>& orientations,
                                          const std::vector<int>& reductions,
                                          const std::vector<std::optional<nb::bytes>>& seek_indexes,
                                          const std::vector<Recipe>& recipes) {
  check_equally_many(recipes.size(), files.size(), orientations.size(), reductions.size(), seek_indexes.size());
  std::vector<JpegSource> sources;
  for (size_t i = 0; i < files.size(); ++i) {
    recipes[i].check_reduction(reductions[i]);
    sources.push_back({bytes_of(files[i]), Orientation(orientations[i]), reductions[i],
                       seek_indexes[i] ? bytes_of(*seek_indexes[i]) : Bytes{}});
  }
  return sources;
}

}  // namespace feedline
