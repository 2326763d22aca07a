// Finds the values of cached samples from their heads, whose format cache/encoding.py describes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "span.h"

namespace feedline {

// One field of a form.
struct Slot {
  int64_t field, dtype, axes, in_body;
};

// What is found out about each value. Its shape follows.
enum Fact { kOffset, kSize, kDtype, kAxes, kShape };

// A table of every field's facts in every row, whose rows vary fastest.
struct Facts {
  int64_t* data;
  size_t fields, facts, rows;

  int64_t& at(size_t field, size_t fact, size_t row) const { return data[(field * facts + fact) * rows + row]; }
};

// Fills in one row. The form has a slot for each field. Returns false if the head or the table does not fit the form.
bool read_head(const uint8_t* head, size_t size, const Slot* form, const Facts& facts, size_t row);

// The heads of a slice's samples, which lie in one buffer. A row without a sample has a negative pack.
struct Heads {
  Span<uint8_t> buffer;
  Span<const int64_t> starts, sizes, packs;
};

// The forms that heads refer to. A head begins with a number, which counts from its pack's place in `listed`.
struct Forms {
  Span<const int64_t> lists, listed;
  Span<const Slot> slots;  // Those of one form after another.
  size_t count;
};

// Fills in the rows whose heads name a form, and returns the others. Throws std::invalid_argument if one does not fit.
std::vector<size_t> read_heads(const Heads& heads, const Forms& forms, const Facts& facts);

}  // namespace feedline
