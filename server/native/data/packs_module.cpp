// The Python face of reading the cache's packs, described in storage/_data.pyi.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "../without_gil.h"
#include "heads.h"
#include "module.h"
#include "packs.h"

using namespace nb::literals;

namespace feedline {
namespace {

using Numbers = Array<const int64_t, -1>;
using Places = Array<const uint8_t, -1>;  // The bytes of an array of PLACE.
using Buffer = Array<uint8_t, -1>;
using Cursor = Array<int64_t, 2>;

constexpr size_t kWorthUnlocking = 256 << 10;  // Copying less takes less time than getting the GIL back.

bool has_room(const Buffer& buffer, size_t start, size_t size) {
  return start <= buffer.size() && size <= buffer.size() - start;
}

// The arguments that say which samples to read, in which order, and where their bytes go.
class Request {
 public:
  Request(Numbers order, Numbers packs, Places places, Buffer buffer, Numbers starts, bool with_body)
      : order_(order), packs_(packs), places_(places), buffer_(buffer), starts_(starts) {
    if (starts.size() != packs.size() || places.size() != packs.size() * sizeof(SamplePlace)) {
      throw std::invalid_argument("each sample must have a pack, a place and a start");
    }
    for (size_t i = 0; i < order.size(); ++i) {
      const size_t row = order(i);
      if (row >= packs.size() || !has_room(buffer, starts(row), place(row).span(with_body))) {
        throw std::invalid_argument("a sample does not exist, or does not fit the buffer");
      }
    }
  }

  // Calls `read(row, pack, place, to)` as the accesses of an `AccessRun`, and returns how many succeeded in a row.
  template <class Read>
  size_t run(const Cursor& cursor, Read read) const {
    size_t done = 0;
    for (; done < order_.size() && !__atomic_load_n(cursor.data() + 1, __ATOMIC_RELAXED); ++done) {
      __atomic_store_n(cursor.data(), static_cast<int64_t>(done), __ATOMIC_RELAXED);
      const size_t row = order_(done);
      if (!read(row, packs_(row), place(row), buffer_.data() + starts_(row))) break;
    }
    return done;
  }

 private:
  SamplePlace place(size_t row) const {
    SamplePlace found;
    std::memcpy(&found, places_.data() + row * sizeof found, sizeof found);
    return found;
  }

  Numbers order_, packs_;
  Places places_;
  Buffer buffer_;
  Numbers starts_;
};

size_t read_samples(PackFiles& files, Numbers order, Numbers packs, Places places, Buffer buffer, Numbers starts,
                    Cursor cursor, bool with_body, bool mapped) {
  const Request request(order, packs, places, buffer, starts, with_body);
  const WithoutGil unlocked;
  SampleReader reader(files, mapped);
  return request.run(cursor, [&](size_t, size_t pack, const SamplePlace& place, uint8_t* to) {
    return reader.read(pack, place, with_body, to);
  });
}

std::shared_ptr<MappedSamples> map_samples(std::shared_ptr<PackFiles> files, Numbers order, Numbers packs,
                                           Places places, Buffer buffer, Numbers starts, Cursor cursor) {
  const Request request(order, packs, places, buffer, starts, false);
  const auto slice = std::make_shared<MappedSamples>(MappedSamples{files, std::vector<MappedSample>(packs.size())});
  const WithoutGil unlocked;
  const FaultGuard guard;
  const size_t done = request.run(cursor, [&](size_t row, size_t pack, const SamplePlace& place, uint8_t* to) {
    MappedSample& sample = slice->samples[row];
    if (!sample.load(*files, pack, place, guard)) return false;
    std::copy(sample.head.begin(), sample.head.end(), to);
    return true;
  });
  return done == order.size() ? slice : nullptr;
}

bool copy_values(std::shared_ptr<MappedSamples> slice, Numbers offsets, Numbers sizes, Buffer buffer) {
  if (offsets.size() != sizes.size()) throw std::invalid_argument("each value must have an offset and a size");
  MappedSampleReader reader(slice);
  const WithoutGil unlocked;
  for (size_t row = 0, start = 0; row < sizes.size(); start += sizes(row++)) {
    if (sizes(row) == 0) continue;
    if (!has_room(buffer, start, sizes(row))) throw std::invalid_argument("the values do not fit the buffer");
    const uint8_t* const bytes = reader.read(row, offsets(row), sizes(row));
    if (!bytes) return false;
    std::memcpy(buffer.data() + start, bytes, sizes(row));
  }
  return true;
}

nb::capsule checked_bytes(std::shared_ptr<MappedSamples> slice) {
  const CheckedBytes* const reader = new MappedSampleReader(std::move(slice));
  return {reader, CheckedBytes::kCapsuleName, [](void* held) noexcept { delete static_cast<CheckedBytes*>(held); }};
}

std::vector<size_t> read_heads(Buffer buffer, Numbers starts, Numbers sizes, Numbers packs, Numbers lists,
                               Numbers listed, Array<const int64_t, -1, -1, 4> forms, Array<int64_t, -1, -1, -1> out) {
  const Facts facts{out.data(), out.shape(0), out.shape(1), out.shape(2)};
  const auto require = [](bool holds) {
    if (!holds) throw std::invalid_argument("a head does not fit its form, or the arguments do not fit each other");
  };
  require(starts.size() == facts.rows && sizes.size() == facts.rows && packs.size() == facts.rows);
  require(forms.shape(1) == facts.fields);
  std::vector<size_t> others;
  for (size_t row = 0; row < facts.rows; ++row) {
    uint32_t number = UINT32_MAX;
    if (packs(row) >= 0) {
      require(size_t(packs(row)) < lists.size() && sizes(row) >= 4 && has_room(buffer, starts(row), sizes(row)));
      std::memcpy(&number, buffer.data() + starts(row), sizeof number);
    }
    if (number == UINT32_MAX) {
      others.push_back(row);
      continue;
    }
    const size_t entry = size_t(lists(packs(row))) + number;
    require(entry < listed.size() && size_t(listed(entry)) < forms.shape(0));
    const Slot* const form = reinterpret_cast<const Slot*>(forms.data()) + listed(entry) * facts.fields;
    require(read_head(buffer.data() + starts(row), sizes(row), form, facts, row));
  }
  return others;
}

void fill_rows(Buffer buffer, Numbers starts, Numbers sizes, nb::ndarray<nb::c_contig, nb::device::cpu> out) {
  const size_t rows = starts.size(), width = rows ? out.nbytes() / rows : 0;
  if (sizes.size() != rows) throw std::invalid_argument("each value must have a start and a size");
  std::optional<WithoutGil> unlocked;
  if (out.nbytes() >= kWorthUnlocking) unlocked.emplace();
  for (size_t row = 0; row < rows && width; ++row) {
    const size_t size = sizes(row);
    if (size > width || !has_room(buffer, starts(row), size)) throw std::invalid_argument("a value does not fit");
    uint8_t* const to = static_cast<uint8_t*>(out.data()) + row * width;
    std::fill(std::copy_n(buffer.data() + starts(row), size, to), to + width, 0);
  }
}

}  // namespace

void add_packs(nb::module_& module) {
  module.def("read_heads", read_heads, "buffer"_a, "starts"_a, "sizes"_a, "packs"_a, "lists"_a, "listed"_a, "forms"_a,
             "out"_a.noconvert());
  module.def("fill_rows", fill_rows, "buffer"_a, "starts"_a, "sizes"_a, "out"_a.noconvert());
  nb::class_<MappedSamples>(module, "MappedSamples")
      .def("copy", copy_values, "offsets"_a, "sizes"_a, "buffer"_a.noconvert())
      .def("checked_bytes", checked_bytes);
  nb::class_<PackFiles>(module, "PackFiles")
      .def(nb::init<size_t>(), "most_mapped"_a)
      .def("__len__", &PackFiles::size)
      .def("add", [](PackFiles& files, const nb::bytes& path) { files.add({path.c_str(), path.size()}); }, "path"_a)
      .def("unmap", &PackFiles::unmap, "pack"_a)
      .def("read", read_samples, "order"_a, "packs"_a, "places"_a, "buffer"_a.noconvert(), "starts"_a,
           "cursor"_a.noconvert(), "with_body"_a, "mapped"_a)
      .def("map", map_samples, "order"_a, "packs"_a, "places"_a, "buffer"_a.noconvert(), "starts"_a,
           "cursor"_a.noconvert());
}

}  // namespace feedline
