// From Python's arguments to the kernel's own types. A caller's mistake throws std::invalid_argument.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <climits>

#include "recipe.h"

namespace nb = nanobind;

namespace feedline {

template <class Item, nb::ssize_t... kShape>
using Array = nb::ndarray<Item, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;
template <class Byte>
using Pixels = Array<Byte, -1, -1, kChannels>;
using Passes = Array<const int32_t, -1, -1, kPassWidth>;

template <class Byte>
View<Byte> view_of(const Pixels<Byte>& array) {
  if (array.shape(0) > INT_MAX || array.shape(1) > INT_MAX) throw std::invalid_argument("a picture is too large");
  const int height = static_cast<int>(array.shape(0)), width = static_cast<int>(array.shape(1));
  return {array.data(), height, width, ptrdiff_t{width} * kChannels};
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

inline std::vector<Recipe> recipes_of(const Passes& passes, const std::vector<Pixels<uint8_t>>& out) {
  check_equally_many(passes.shape(0), out.size());
  std::vector<Recipe> recipes;
  const size_t count = passes.shape(1);
  for (size_t i = 0; i < out.size(); ++i) {
    recipes.emplace_back(passes.data() + i * count * kPassWidth, count, view_of(out[i]));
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
