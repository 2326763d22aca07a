#include "packed_rows.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "streaming_copy.h"

namespace feedline {
namespace {

constexpr int64_t kIgnored = -100;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the pieces do not fit the arrays");
}

}  // namespace

template <class Token>
void fill_packed_rows(const Pieces<Token>& all, const PackedRows& rows) {
  const auto& [tokens, has_loss, counts, sizes] = all;
  const size_t width = rows.width;
  for (const Span<int64_t>& column : {rows.input_ids, rows.labels, rows.position_ids, rows.segment_ids}) {
    require(!column.data || (width && column.size % width == 0 && column.size / width == sizes.size));
  }
  require(!has_loss.data || has_loss.size == tokens.size);

  // Each row is made in the processor's cache, and then written out past it, since only the trainer will read it.
  std::vector<int64_t> line(width);
  std::vector<int64_t*> bounds;  // Where the row's pieces begin in the line, and where its padding does.
  int64_t *const begin = line.data(), *const end = begin + width;
  for (size_t row = 0, piece = 0, first = 0; row < sizes.size; ++row) {
    require(counts.has(piece, sizes[row]));
    bounds.assign(1, begin);
    for (const size_t stop = piece + sizes[row]; piece < stop; ++piece) {
      require(counts[piece] > 0 && counts[piece] <= end - bounds.back());
      bounds.push_back(bounds.back() + counts[piece]);
    }
    int64_t* const padding = bounds.back();
    const size_t filled = padding - begin, pieces = bounds.size() - 1;
    require(tokens.has(first, filled));
    const auto write = [&](const Span<int64_t>& column) {
      if (!column.data) return;
      auto* const to = reinterpret_cast<uint8_t*>(column.data + row * width);
      streaming_copy(to, reinterpret_cast<const uint8_t*>(begin), width * sizeof(int64_t));
    };

    std::fill(std::copy_n(tokens.data + first, filled, begin), end, rows.pad_id);
    write(rows.input_ids);
    if (rows.labels.data) {
      if (const bool* const counted = has_loss.data ? has_loss.data + first : nullptr) {
        for (size_t at = 0; at < filled; ++at) begin[at] = counted[at] ? begin[at] : kIgnored;
      }
      for (size_t i = 0; i < pieces; ++i) *bounds[i] = kIgnored;
      std::fill(padding, end, kIgnored);
      write(rows.labels);
    }
    if (rows.position_ids.data) {
      for (size_t i = 0; i <= pieces; ++i) std::iota(bounds[i], i < pieces ? bounds[i + 1] : end, int64_t{0});
      write(rows.position_ids);
    }
    if (rows.segment_ids.data) {
      for (size_t i = 0; i < pieces; ++i) std::fill(bounds[i], bounds[i + 1], int64_t(i + 1));
      std::fill(padding, end, 0);
      write(rows.segment_ids);
    }
    first += filled;
  }
}

template void fill_packed_rows(const Pieces<uint16_t>&, const PackedRows&);
template void fill_packed_rows(const Pieces<uint32_t>&, const PackedRows&);

}  // namespace feedline
