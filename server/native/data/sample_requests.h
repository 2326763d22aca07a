// Reads a slice's samples out of the cache's packs into one buffer, and lays their values out in rows. Places, starts
// and sizes come from the cache's files, so everything here throws std::invalid_argument at those that do not fit.
#pragma once

#include <memory>

#include "packs.h"
#include "span.h"

namespace feedline {

// Says which samples to read, in which order, and where their bytes go.
struct SampleRequest {
  Span<const int64_t> order, packs;
  Span<const uint8_t> places;  // The bytes of a `SamplePlace` for each sample.
  Span<uint8_t> buffer;
  Span<const int64_t> starts;
  int64_t* cursor;  // The two numbers of an `AccessRun`: the access under way, and whether to stop.
};

// Returns how many samples were read before the first that could not be.
size_t read_samples(PackFiles& files, const SampleRequest& request, bool with_body, bool mapped);

// Reads the samples' heads, and leaves their bodies in the mapped packs. Returns null unless all could be read.
std::shared_ptr<MappedSamples> map_samples(std::shared_ptr<PackFiles> files, const SampleRequest& request);

// Copies one value of each sample to the buffer, end to end. Returns false if one is damaged.
bool copy_values(std::shared_ptr<const MappedSamples> slice, Span<const int64_t> offsets, Span<const int64_t> sizes,
                 Span<uint8_t> buffer);

// Copies each value to the beginning of its row of `out`, and fills the rest of the row with zeros.
void fill_rows(Span<uint8_t> buffer, Span<const int64_t> starts, Span<const int64_t> sizes, Span<uint8_t> out);

// Copies ranges of the buffer to `out`, end to end. They must fill it.
void join_ranges(Span<const uint8_t> buffer, Span<const int64_t> starts, Span<const int64_t> stops, Span<uint8_t> out);

}  // namespace feedline
