// A view of an array, as std::span is from C++20 on.
#pragma once

#include <cstddef>
#include <type_traits>

namespace feedline {

template <class Item>
struct Span {
  Item* data;
  size_t size;

  Item& operator[](size_t index) const { return data[index]; }

  // Whether the span has `count` items from `start` on. Negative numbers become too large.
  bool has(size_t start, size_t count) const { return start <= size && count <= size - start; }
};

// Returns a view of anything that has `data()` and `size()`.
template <class Array>
auto span_of(Array& array) {
  return Span<std::remove_pointer_t<decltype(array.data())>>{array.data(), array.size()};
}

}  // namespace feedline
