#pragma once

#include <nanobind/nanobind.h>

namespace feedline {

void add_gpu(nanobind::module_ module);

}  // namespace feedline
