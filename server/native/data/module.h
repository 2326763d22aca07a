// What the Python faces of the data path share. Each *_module.cpp adds its functions to the one module.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace nb = nanobind;

namespace feedline {

template <class Item, nb::ssize_t... kShape>
using Array = nb::ndarray<Item, nb::shape<kShape...>, nb::c_contig, nb::device::cpu>;

void add_files(nb::module_& module);
void add_packs(nb::module_& module);
void add_rows(nb::module_& module);
void add_tokens(nb::module_& module);
void add_snappy(nb::module_& module);

}  // namespace feedline
