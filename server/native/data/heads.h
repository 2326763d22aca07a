// Finds the values of cached samples from their heads, whose format cache/encoding.py describes.
#pragma once

#include <cstddef>
#include <cstdint>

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

}  // namespace feedline
