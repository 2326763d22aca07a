// The Python face of finding restarts in a Snappy stream, described in storage/_data.pyi.
#include "../without_gil.h"
#include "module.h"
#include "snappy.h"

using namespace nb::literals;

namespace feedline {
namespace {

nb::bytes list_restarts(const nb::bytes& stream) {
  const auto* data = static_cast<const uint8_t*>(stream.data());
  const auto size = static_cast<int64_t>(stream.size());
  std::vector<SnappyLiteral> found;
  {
    const WithoutGil released;
    found = snappy_restarts(data, size);
  }
  return nb::bytes(found.data(), found.size() * sizeof(SnappyLiteral));
}

}  // namespace

void add_snappy(nb::module_& module) { module.def("snappy_restarts", list_restarts, "stream"_a); }

}  // namespace feedline
