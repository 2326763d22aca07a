// The Python face of reading whole files and of copying rows, described in storage/_data.pyi.
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string_view>

#include "../without_gil.h"
#include "files.h"
#include "module.h"
#include "streaming_copy.h"

using namespace nb::literals;

namespace feedline {
namespace {

// The files are read straight into new `bytes`, which have room for a closing zero.
nb::list read_files(const nb::bytes& folder, const std::vector<nb::bytes>& names, Array<const int64_t, -1> sizes,
                    Array<int64_t, 2> cursor) {
  const size_t count = names.size();
  if (sizes.shape(0) != count) throw std::invalid_argument("each file must have a name and a size");
  struct Wanted {
    size_t number, size;
    std::string_view name;
    nb::object content;
    char* to;
  };
  std::vector<Wanted> files;
  for (size_t i = 0; i < count; ++i) {
    const int64_t size = sizes.data()[i];
    if (size <= 0) continue;  // Python has only one empty `bytes`, which must not be written to.
    nb::object content = nb::steal(PyBytes_FromStringAndSize(nullptr, size));
    if (!content.is_valid()) throw nb::python_error();
    char* const to = PyBytes_AsString(content.ptr());
    files.push_back({i, static_cast<size_t>(size), {names[i].c_str(), names[i].size()}, std::move(content), to});
  }

  std::string path(folder.c_str(), folder.size());
  const size_t folder_size = path.size();
  size_t done = 0;
  {
    const WithoutGil unlocked;
    for (; done < files.size() && !__atomic_load_n(cursor.data() + 1, __ATOMIC_RELAXED); ++done) {
      const Wanted& file = files[done];
      __atomic_store_n(cursor.data(), static_cast<int64_t>(file.number), __ATOMIC_RELAXED);
      path.resize(folder_size);
      if (!read_whole_file(path.append(file.name), file.to, file.size)) break;
    }
  }

  nb::list contents;
  for (size_t i = 0, next = 0; i < count; ++i) {
    contents.append(next < done && files[next].number == i ? files[next++].content : nb::none());
  }
  return contents;
}

void copy(Array<uint8_t, -1> to, Array<const uint8_t, -1> from) {
  if (to.size() != from.size()) throw std::invalid_argument("the arrays must be equally large");
  const WithoutGil unlocked;
  streaming_copy(to.data(), from.data(), to.size());
}

}  // namespace

void add_files(nb::module_& module) {
  module.def("read_files", read_files, "folder"_a, "names"_a, "sizes"_a.noconvert(), "cursor"_a.noconvert());
  module.def("copy", copy, "to"_a.noconvert(), "source"_a.noconvert());
}

}  // namespace feedline
