// The Python face of reading the files of cache entries, such as the rows of a table, described in storage/_data.pyi.
#include "../without_gil.h"
#include "checked_file.h"
#include "crc32c.h"
#include "mapping.h"
#include "module.h"

using namespace nb::literals;

namespace feedline {
namespace {

bool gather(const MappedFile& file, const MappedFile& checksums, size_t first_checksum, Array<const uint32_t, -1> seeds,
            Array<const int64_t, -1> offsets, nb::handle sizes, Array<uint8_t, -1> out) {
  ByteRanges ranges{offsets.data(), nullptr, 0, offsets.size()};
  Array<const int64_t, -1> each;
  if (!nb::try_cast(sizes, ranges.width, false)) {
    each = nb::cast<decltype(each)>(sizes);
    if (each.size() != ranges.count) throw nb::value_error("each offset needs a size");
    ranges.sizes = each.data();
  }
  const WithoutGil released;
  return copy_checked({file, checksums, first_checksum, span_of(seeds)}, ranges, span_of(out));
}

void chunk_checksums(nb::bytes data, Array<uint32_t, -1> out) {
  const auto* start = static_cast<const uint8_t*>(data.data());
  const size_t size = data.size();
  if (out.size() != chunks_in(size)) throw nb::value_error("out must have one number for each chunk");
  const WithoutGil released;
  crc32c_of_chunks(start, size, kChunkBytes, out.data());
}

}  // namespace

void add_rows(nb::module_& module) {
  module.def("gather", gather, "file"_a, "checksums"_a, "first_checksum"_a, "seeds"_a, "offsets"_a, "sizes"_a,
             "out"_a.noconvert());
  module.def("chunk_checksums", chunk_checksums, "data"_a, "out"_a.noconvert());
}

}  // namespace feedline
