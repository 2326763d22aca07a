// The Python face of reading the cache's packs, described in storage/_data.pyi.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "../without_gil.h"
#include "heads.h"
#include "module.h"
#include "packs.h"
#include "sample_requests.h"

using namespace nb::literals;

namespace feedline {
namespace {

using Numbers = Array<const int64_t, -1>;
using Places = Array<const uint8_t, -1>;  // The bytes of an array of PLACE.
using Buffer = Array<uint8_t, -1>;
using Cursor = Array<int64_t, 2>;

constexpr size_t kWorthUnlocking = 256 << 10;  // Copying less takes less time than getting the GIL back.

size_t read(PackFiles& files, Numbers order, Numbers packs, Places places, Buffer buffer, Numbers starts, Cursor cursor,
            bool with_body, bool mapped) {
  const SampleRequest request{span_of(order),  span_of(packs),  span_of(places),
                              span_of(buffer), span_of(starts), cursor.data()};
  const WithoutGil unlocked;
  return read_samples(files, request, with_body, mapped);
}

std::shared_ptr<MappedSamples> map(std::shared_ptr<PackFiles> files, Numbers order, Numbers packs, Places places,
                                   Buffer buffer, Numbers starts, Cursor cursor) {
  const SampleRequest request{span_of(order),  span_of(packs),  span_of(places),
                              span_of(buffer), span_of(starts), cursor.data()};
  const WithoutGil unlocked;
  return map_samples(files, request);
}

bool copy(std::shared_ptr<MappedSamples> slice, Numbers offsets, Numbers sizes, Buffer buffer) {
  const WithoutGil unlocked;
  return copy_values(slice, span_of(offsets), span_of(sizes), span_of(buffer));
}

nb::capsule checked_bytes(std::shared_ptr<MappedSamples> slice) {
  const CheckedBytes* const reader = new MappedSampleReader(std::move(slice));
  return {reader, CheckedBytes::kCapsuleName, [](void* held) noexcept { delete static_cast<CheckedBytes*>(held); }};
}

std::vector<size_t> heads(Buffer buffer, Numbers starts, Numbers sizes, Numbers packs, Numbers lists, Numbers listed,
                          Array<const int64_t, -1, -1, 4> forms, Array<int64_t, -1, -1, -1> out) {
  const Span<const Slot> slots{reinterpret_cast<const Slot*>(forms.data()), forms.shape(0) * forms.shape(1)};
  return read_heads({span_of(buffer), span_of(starts), span_of(sizes), span_of(packs)},
                    {span_of(lists), span_of(listed), slots, forms.shape(0)},
                    {out.data(), out.shape(0), out.shape(1), out.shape(2)});
}

void fill(Buffer buffer, Numbers starts, Numbers sizes, nb::ndarray<nb::c_contig, nb::device::cpu> out) {
  const Span<uint8_t> rows{static_cast<uint8_t*>(out.data()), out.nbytes()};
  std::optional<WithoutGil> unlocked;
  if (rows.size >= kWorthUnlocking) unlocked.emplace();
  fill_rows(span_of(buffer), span_of(starts), span_of(sizes), rows);
}

}  // namespace

void add_packs(nb::module_& module) {
  module.def("read_heads", heads, "buffer"_a, "starts"_a, "sizes"_a, "packs"_a, "lists"_a, "listed"_a, "forms"_a,
             "out"_a.noconvert());
  module.def("fill_rows", fill, "buffer"_a, "starts"_a, "sizes"_a, "out"_a.noconvert());
  nb::class_<MappedSamples>(module, "MappedSamples")
      .def("copy", copy, "offsets"_a, "sizes"_a, "buffer"_a.noconvert())
      .def("checked_bytes", checked_bytes);
  nb::class_<PackFiles>(module, "PackFiles")
      .def(nb::init<size_t>(), "most_mapped"_a)
      .def("__len__", &PackFiles::size)
      .def("add", [](PackFiles& files, const nb::bytes& path) { files.add({path.c_str(), path.size()}); }, "path"_a)
      .def("unmap", &PackFiles::unmap, "pack"_a)
      .def("read", read, "order"_a, "packs"_a, "places"_a, "buffer"_a.noconvert(), "starts"_a,
           "cursor"_a.noconvert(), "with_body"_a, "mapped"_a)
      .def("map", map, "order"_a, "packs"_a, "places"_a, "buffer"_a.noconvert(), "starts"_a,
           "cursor"_a.noconvert());
}

}  // namespace feedline
