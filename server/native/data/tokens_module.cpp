// Joins ranges of stored tokens, and lays them out in packed rows. The functions are described in storage/_data.pyi.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <vector>

#include "../without_gil.h"
#include "module.h"
#include "sample_requests.h"
#include "streaming_copy.h"

using namespace nb::literals;

namespace feedline {
namespace {

using Numbers = Array<const int64_t, -1>;
using Rows = std::optional<Array<int64_t, -1, -1>>;

constexpr int64_t kIgnored = -100;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the pieces do not fit the arrays");
}

void join(Array<const uint8_t, -1> buffer, Numbers starts, Numbers stops, Array<uint8_t, -1> out) {
  const WithoutGil unlocked;
  join_ranges(span_of(buffer), span_of(starts), span_of(stops), span_of(out));
}

template <class Token>
void fill_packed_rows(Array<const Token, -1> tokens, std::optional<Array<const bool, -1>> has_loss, Numbers counts,
                      Numbers sizes, size_t width, int64_t pad_id, Rows input_ids, Rows labels, Rows position_ids,
                      Rows segment_ids) {
  for (const Rows* rows : {&input_ids, &labels, &position_ids, &segment_ids}) {
    require(!*rows || ((*rows)->shape(0) == sizes.size() && (*rows)->shape(1) == width));
  }
  require(!has_loss || has_loss->size() == tokens.size());
  const WithoutGil unlocked;
  // Each row is made in the processor's cache, and then written out past it, since only the trainer will read it.
  std::vector<int64_t> line(width);
  std::vector<int64_t*> bounds;  // Where the row's pieces begin in the line, and where its padding does.
  int64_t *const begin = line.data(), *const end = begin + width;
  for (size_t row = 0, piece = 0, first = 0; row < sizes.size(); ++row) {
    require(size_t(sizes(row)) <= counts.size() - piece);
    bounds.assign(1, begin);
    for (const size_t stop = piece + sizes(row); piece < stop; ++piece) {
      require(counts(piece) > 0 && counts(piece) <= end - bounds.back());
      bounds.push_back(bounds.back() + counts(piece));
    }
    int64_t* const padding = bounds.back();
    const size_t filled = padding - begin, pieces = bounds.size() - 1;
    require(filled <= tokens.size() - first);
    const auto write = [&](const Rows& rows) {
      if (!rows) return;
      auto* const to = reinterpret_cast<uint8_t*>(rows->data() + row * width);
      streaming_copy(to, reinterpret_cast<const uint8_t*>(begin), width * sizeof(int64_t));
    };

    std::fill(std::copy_n(tokens.data() + first, filled, begin), end, pad_id);
    write(input_ids);
    if (labels) {
      if (const bool* const counted = has_loss ? has_loss->data() + first : nullptr) {
        for (size_t at = 0; at < filled; ++at) begin[at] = counted[at] ? begin[at] : kIgnored;
      }
      for (size_t i = 0; i < pieces; ++i) *bounds[i] = kIgnored;
      std::fill(padding, end, kIgnored);
      write(labels);
    }
    if (position_ids) {
      for (size_t i = 0; i <= pieces; ++i) std::iota(bounds[i], i < pieces ? bounds[i + 1] : end, int64_t{0});
      write(position_ids);
    }
    if (segment_ids) {
      for (size_t i = 0; i < pieces; ++i) std::fill(bounds[i], bounds[i + 1], int64_t(i + 1));
      std::fill(padding, end, 0);
      write(segment_ids);
    }
    first += filled;
  }
}

template <class Token>
void add_filling(nb::module_& module) {
  module.def("fill_packed_rows", fill_packed_rows<Token>, "tokens"_a.noconvert(), "has_loss"_a.none(), "counts"_a,
             "sizes"_a, "width"_a, "pad_id"_a, "input_ids"_a.noconvert() = nb::none(),
             "labels"_a.noconvert() = nb::none(), "position_ids"_a.noconvert() = nb::none(),
             "segment_ids"_a.noconvert() = nb::none());
}

}  // namespace

void add_tokens(nb::module_& module) {
  module.def("join_ranges", join, "buffer"_a, "starts"_a, "stops"_a, "out"_a.noconvert());
  add_filling<uint16_t>(module);
  add_filling<uint32_t>(module);
}

}  // namespace feedline
