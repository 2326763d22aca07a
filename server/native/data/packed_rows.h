// Lays tokens out in packed rows, as sources/packed.py describes them.
#pragma once

#include <cstdint>

#include "span.h"

namespace feedline {

// The rows have `sizes` pieces each, and the pieces have `counts` of the tokens each.
template <class Token>
struct Pieces {
  Span<const Token> tokens;
  Span<const bool> has_loss;  // Its data is null if every token has loss.
  Span<const int64_t> counts, sizes;
};

// A column whose data is null is not wanted.
struct PackedRows {
  size_t width;
  int64_t pad_id;
  Span<int64_t> input_ids, labels, position_ids, segment_ids;
};

// Throws std::invalid_argument if the pieces do not fit the rows. `Token` is uint16_t or uint32_t.
template <class Token>
void fill_packed_rows(const Pieces<Token>& pieces, const PackedRows& rows);

}  // namespace feedline
