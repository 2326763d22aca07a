#include "sample_requests.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace feedline {
namespace {

SamplePlace place_of(const SampleRequest& request, size_t row) {
  SamplePlace found;
  std::memcpy(&found, request.places.data + row * sizeof found, sizeof found);
  return found;
}

// Calls `read(row, pack, place, to)` as the accesses of an `AccessRun`, and returns how many succeeded in a row.
template <class Read>
size_t run(const PackFiles& files, const SampleRequest& request, bool with_body, Read read) {
  const auto& [order, packs, places, buffer, starts, cursor] = request;
  if (starts.size != packs.size || places.size != packs.size * sizeof(SamplePlace)) {
    throw std::invalid_argument("each sample must have a pack, a place and a start");
  }
  for (size_t i = 0; i < order.size; ++i) {
    const size_t row = order[i];
    if (row >= packs.size || !buffer.has(starts[row], place_of(request, row).span(with_body))) {
      throw std::invalid_argument("a sample does not exist, or does not fit the buffer");
    }
  }
  size_t done = 0;
  for (; done < order.size && !__atomic_load_n(cursor + 1, __ATOMIC_RELAXED); ++done) {
    __atomic_store_n(cursor, static_cast<int64_t>(done), __ATOMIC_RELAXED);
    const size_t row = order[done], next = order[std::min(done + 1, order.size - 1)];
    files.prefetch(packs[next], place_of(request, next), with_body);  // Small samples mostly wait for memory.
    if (!read(row, packs[row], place_of(request, row), buffer.data + starts[row])) break;
  }
  return done;
}

}  // namespace

size_t read_samples(PackFiles& files, const SampleRequest& request, bool with_body, bool mapped) {
  SampleReader reader(files, mapped);
  return run(files, request, with_body, [&](size_t, size_t pack, const SamplePlace& place, uint8_t* to) {
    return reader.read(pack, place, with_body, to);
  });
}

std::shared_ptr<MappedSamples> map_samples(std::shared_ptr<PackFiles> files, const SampleRequest& request) {
  const auto slice =
      std::make_shared<MappedSamples>(MappedSamples{files, std::vector<MappedSample>(request.packs.size)});
  const FaultGuard guard;
  const auto load = [&](size_t row, size_t pack, const SamplePlace& place, uint8_t* to) {
    MappedSample& sample = slice->samples[row];
    if (!sample.load(*files, pack, place, guard)) return false;
    std::copy(sample.head.begin(), sample.head.end(), to);
    return true;
  };
  return run(*files, request, false, load) == request.order.size ? slice : nullptr;
}

bool copy_values(std::shared_ptr<const MappedSamples> slice, Span<const int64_t> offsets, Span<const int64_t> sizes,
                 Span<uint8_t> buffer) {
  if (offsets.size != sizes.size) throw std::invalid_argument("each value must have an offset and a size");
  MappedSampleReader reader(std::move(slice));
  for (size_t row = 0, start = 0; row < sizes.size; start += sizes[row++]) {
    if (sizes[row] == 0) continue;
    if (!buffer.has(start, sizes[row])) throw std::invalid_argument("the values do not fit the buffer");
    const uint8_t* const bytes = reader.read(row, offsets[row], sizes[row]);
    if (!bytes) return false;
    std::memcpy(buffer.data + start, bytes, sizes[row]);
  }
  return true;
}

void fill_rows(Span<uint8_t> buffer, Span<const int64_t> starts, Span<const int64_t> sizes, Span<uint8_t> out) {
  const size_t rows = starts.size, width = rows ? out.size / rows : 0;
  if (sizes.size != rows) throw std::invalid_argument("each value must have a start and a size");
  for (size_t row = 0; row < rows && width; ++row) {
    const size_t size = sizes[row];
    if (size > width || !buffer.has(starts[row], size)) throw std::invalid_argument("a value does not fit");
    uint8_t* const to = out.data + row * width;
    std::fill(std::copy_n(buffer.data + starts[row], size, to), to + width, 0);
  }
}

void join_ranges(Span<const uint8_t> buffer, Span<const int64_t> starts, Span<const int64_t> stops, Span<uint8_t> out) {
  if (starts.size != stops.size) throw std::invalid_argument("each range must have a start and a stop");
  size_t done = 0;
  for (size_t i = 0; i < starts.size; ++i) {
    const size_t start = starts[i], size = stops[i] - start;
    if (!buffer.has(start, size) || !out.has(done, size)) throw std::invalid_argument("a range does not fit");
    std::copy_n(buffer.data + start, size, out.data + done);
    done += size;
  }
  if (done != out.size) throw std::invalid_argument("the ranges do not fill the array");
}

}  // namespace feedline
