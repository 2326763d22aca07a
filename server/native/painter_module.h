#pragma once

#include <nanobind/nanobind.h>

namespace feedline {

void add_painter(nanobind::module_ module);

}  // namespace feedline
