// Joins ranges of stored tokens, and lays them out in packed rows. The functions are described in storage/_data.pyi.
#include <nanobind/stl/optional.h>

#include <optional>

#include "../without_gil.h"
#include "module.h"
#include "packed_rows.h"
#include "sample_requests.h"

using namespace nb::literals;

namespace feedline {
namespace {

using Numbers = Array<const int64_t, -1>;
using Rows = std::optional<Array<int64_t, -1, -1>>;

template <class Array>
auto span_if(std::optional<Array>& array) {
  return array ? span_of(*array) : decltype(span_of(*array)){};
}

void join(Array<const uint8_t, -1> buffer, Numbers starts, Numbers stops, Array<uint8_t, -1> out) {
  const WithoutGil unlocked;
  join_ranges(span_of(buffer), span_of(starts), span_of(stops), span_of(out));
}

template <class Token>
void fill(Array<const Token, -1> tokens, std::optional<Array<const bool, -1>> has_loss, Numbers counts, Numbers sizes,
          size_t width, int64_t pad_id, Rows input_ids, Rows labels, Rows position_ids, Rows segment_ids) {
  const WithoutGil unlocked;
  fill_packed_rows<Token>({span_of(tokens), span_if(has_loss), span_of(counts), span_of(sizes)},
                          {width, pad_id, span_if(input_ids), span_if(labels), span_if(position_ids),
                           span_if(segment_ids)});
}

template <class Token>
void add_filling(nb::module_& module) {
  module.def("fill_packed_rows", fill<Token>, "tokens"_a.noconvert(), "has_loss"_a.none(), "counts"_a,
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
