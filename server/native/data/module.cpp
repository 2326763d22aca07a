// The Python face of the data path, described in storage/_data.pyi. Arguments are checked while the GIL is held, and
// the work is done without it.
#include "module.h"

#include <system_error>

#include "mapping.h"

using namespace nb::literals;

NB_MODULE(_data, module) {
  // Daemon threads may hold objects when the interpreter exits. The setting holds for the image kernel too.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  nb::class_<feedline::MappedFile>(module, "MappedFile")
      .def(nb::init<int>(), "descriptor"_a)
      .def_prop_ro("size", &feedline::MappedFile::size);
  feedline::add_files(module);
  feedline::add_packs(module);
  feedline::add_rows(module);
  feedline::add_tokens(module);
  feedline::add_snappy(module);
}
