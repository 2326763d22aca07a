// Fuzzes the data path with files that are damaged, cut and overwritten, also while they are being read. Whatever it
// accepts must be the bytes that were written.
//
// Usage: fuzz SEED ROUNDS FOLDER. It prints how many reads of each kind were accepted and refused.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <stdexcept>
#include <thread>

#include "checked_file.h"
#include "crc32c.h"
#include "files.h"
#include "heads.h"
#include "mapping.h"
#include "packed_rows.h"
#include "packs.h"
#include "sample_requests.h"
#include "snappy.h"
#include "span.h"
#include "streaming_copy.h"

#define CHECK(condition) ((condition) ? void() : (std::fprintf(stderr, "%d: %s\n", __LINE__, #condition), std::abort()))

using namespace feedline;

namespace {

using Data = std::vector<uint8_t>;
using Numbers = std::vector<int64_t>;

std::mt19937_64 random_bits;
std::map<std::string, std::pair<int, int>> verdicts;

size_t below(size_t limit) { return random_bits() % limit; }
bool one_in(size_t count) { return below(count) == 0; }
size_t any_size(int most_bits) { return below(size_t{1} << below(most_bits + 1)); }

// Mostly `usual`, and else a number that overflows careless arithmetic.
size_t or_wild(size_t usual) { return !one_in(16) ? usual : one_in(2) ? random_bits() : -any_size(16); }

bool counted(const char* kind, bool accepted) {
  ++(accepted ? verdicts[kind].first : verdicts[kind].second);
  return accepted;
}

// Returns whether `work` has accepted its arguments.
template <class Work>
bool accepts(Work work) {
  try {
    work();
    return true;
  } catch (const std::logic_error&) {
    return false;
  }
}

template <class Item>
Span<const Item> view(const std::vector<Item>& items) {
  return span_of(items);
}

// Now and then spoils a number of one of the lists, or drops its last. Returns whether it has.
bool maybe_spoil(std::initializer_list<Numbers*> lists) {
  Numbers& numbers = *lists.begin()[below(lists.size())];
  if (one_in(2) || numbers.empty()) return false;
  if (one_in(8)) {
    numbers = Numbers(numbers.begin(), numbers.end() - 1);
  } else {
    int64_t& number = numbers[below(numbers.size())];
    number = one_in(2) ? size_t(number) + 1 + any_size(4) : one_in(2) ? random_bits() : -any_size(16);
  }
  return true;
}

Data noise(size_t size) {
  Data data(size + 8);
  for (size_t at = 0; at < size; at += 8) {
    const uint64_t word = random_bits();
    std::memcpy(&data[at], &word, 8);
  }
  return {data.begin(), data.begin() + size};
}

// A file that a thread of its own may flip bytes in, and cut.
class Victim {
 public:
  Victim(const std::string& path, const Data& content) : size_(content.size()) {
    unlink(path.c_str());
    descriptor = open(path.c_str(), O_RDWR | O_CREAT, 0600);
    CHECK(write(descriptor, content.data(), size_) == static_cast<ssize_t>(size_));
  }

  ~Victim() {
    if (vandal_.joinable()) vandal_.join();
    close(descriptor);
  }

  void maybe_damage() {
    if (!one_in(3) || !size_ || vandal_.joinable()) return;
    damaged = true;
    const auto damage = [this, at = below(size_), cut = one_in(2), junk = noise(1 + any_size(13))] {
      CHECK(cut ? !ftruncate(descriptor, at) : pwrite(descriptor, junk.data(), junk.size(), at) > 0);
    };
    one_in(3) ? void(vandal_ = std::thread(damage)) : damage();
  }

  int descriptor;
  bool damaged = false;

 private:
  size_t size_;
  std::thread vandal_;
};

uint32_t crc_by_definition(const Data& data, uint32_t crc) {
  crc = ~crc;
  for (const uint8_t byte : data) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
  }
  return ~crc;
}

void fuzz_checksums() {
  const Data data = noise(any_size(14));
  const uint32_t before = random_bits(), expected = crc_by_definition(data, before);
  const size_t split = below(data.size() + 1), rest = data.size() - split;
  Data copy(data.size());
  CHECK(portable_crc32c(data.data(), data.size(), before) == expected);
  CHECK(crc32c(data.data() + split, rest, crc32c(data.data(), split, before)) == expected);
  const uint32_t half = copy_with_crc32c(copy.data(), data.data(), split, before);
  CHECK(copy_with_crc32c(copy.data() + split, data.data() + split, rest, half) == expected && copy == data);

  const size_t chunk = 1 + (one_in(2) ? below(200) : 8 * below(20) + 7);
  std::vector<uint32_t> crcs((data.size() + chunk - 1) / chunk);
  crc32c_of_chunks(data.data(), data.size(), chunk, crcs.data());
  for (size_t at = 0; at < data.size(); at += chunk) {
    CHECK(crcs[at / chunk] == portable_crc32c(&data[at], std::min(chunk, data.size() - at)));
  }
}

void fuzz_streaming_copy() {
  const Data from = noise(any_size(14));
  const size_t at = below(64);
  Data to(at + from.size());
  streaming_copy(to.data() + at, from.data(), from.size());
  CHECK(std::equal(from.begin(), from.end(), to.begin() + at));
}

uint32_t add_record(Data& file, const Data& record) {
  const uint32_t crc = crc32c(record.data(), record.size()), trailer = (crc >> 15 | crc << 17) + 0xA282EAD8;
  file.resize(file.size() + kRecordHeader);
  file.insert(file.end(), record.begin(), record.end());
  for (int shift = 0; shift < 32; shift += 8) file.push_back(trailer >> shift);
  return crc;
}

SamplePlace add_sample(Data& file) {
  const Data head = noise(any_size(9)), body = noise(any_size(16));
  SamplePlace place{int64_t(file.size()), uint32_t(head.size()), uint32_t(body.size()), 0, 0};
  place.head_crc = add_record(file, head);
  place.body_crc = add_record(file, body);
  Data checkpoints;
  uint32_t crc = 0;
  for (size_t at = 0; at < body.size(); at += kCheckpointBytes) {
    crc = crc32c(&body[at], std::min(kCheckpointBytes, body.size() - at), crc);
    for (int shift = 0; shift < 32; shift += 8) checkpoints.push_back(crc >> shift);
  }
  if (!one_in(4)) add_record(file, checkpoints);
  return place;
}

void fuzz_packs(const std::string& folder) {
  const auto slice = std::make_shared<MappedSamples>(MappedSamples{std::make_shared<PackFiles>(SIZE_MAX), {}});
  PackFiles& packs = *slice->packs;
  Data contents[2];
  std::vector<std::pair<size_t, SamplePlace>> samples;
  for (int i = 0; i < 4; ++i) samples.emplace_back(i % 2, add_sample(contents[i % 2]));
  Victim files[] = {{folder + "/0", contents[0]}, {folder + "/1", contents[1]}};
  for (const char* name : {"/0", "/1", "/missing"}) packs.add(folder + name);

  const FaultGuard guard;
  SampleReader whole(packs, one_in(2));
  for (const auto& [pack, place] : samples) {
    if (one_in(4)) files[pack].maybe_damage();
    const bool with_body = one_in(2);
    Data copy(place.span(with_body));
    const uint8_t* const written = contents[pack].data() + place.start();
    if (counted("pack", whole.read(pack, place, with_body, copy.data()))) {
      CHECK(std::equal(written, written + place.head, copy.begin()));
      CHECK(!with_body || std::equal(copy.end() - place.body, copy.end(), written + place.body_offset()));
    } else {
      CHECK(files[pack].damaged);
    }
    CHECK(slice->samples.emplace_back().load(packs, pack, place, guard) || files[pack].damaged);

    SamplePlace wild = place;
    wild.offset = or_wild(place.offset), wild.body = or_wild(place.body);
    MappedSample().load(packs, or_wild(below(3)), wild, guard);
    if (one_in(8)) packs.unmap(or_wild(pack));
  }

  MappedSampleReader reader(slice);
  for (size_t number = 0; number < samples.size(); ++number) {
    const auto& [pack, place] = samples[number];
    const bool in_head = one_in(8);
    const size_t start = in_head ? 0 : place.body_offset(), end = place.span(!in_head);
    for (size_t at = start + below(end - start + 1), strips = 6; at < end && strips--;) {
      if (one_in(8)) files[pack].maybe_damage();
      const size_t size = 1 + std::min(any_size(14), end - at - 1);
      const uint8_t* const copy = reader.read(number, at, size);
      CHECK(counted("strip", copy) || files[pack].damaged);
      CHECK(!copy || !std::memcmp(copy, &contents[pack][place.start() + at], size));
      at = one_in(4) ? start + below(end - start) : at + size;
    }
    const size_t offset = or_wild(below(end + 64)), size = or_wild(1 + any_size(8));
    const size_t span = place.span(true);
    CHECK(!reader.read(number, offset, size) || !size || (size <= span && offset <= span - size));
    CHECK(!reader.read(samples.size() + any_size(62), 0, 1));
  }
}

void fuzz_requests(const std::string& folder) {
  const auto files = std::make_shared<PackFiles>(SIZE_MAX);
  const bool with_body = one_in(2);
  Data content;
  std::vector<SamplePlace> places;
  Numbers order, packs, starts, sizes, offsets, bodies;
  size_t total = 0, body_bytes = 0;
  for (size_t row = 0, rows = 1 + below(3); row < rows; ++row) {
    const SamplePlace& place = places.emplace_back(add_sample(content));
    order.push_back(row), packs.push_back(0), starts.push_back(total), sizes.push_back(place.span(with_body));
    offsets.push_back(place.body_offset()), bodies.push_back(place.body);
    total += sizes.back(), body_bytes += place.body;
  }
  std::shuffle(order.begin(), order.end(), random_bits);
  Victim file(folder + "/requested", content);
  files->add(folder + "/requested");
  file.maybe_damage();

  const size_t rows = places.size(), width = *std::max_element(sizes.begin(), sizes.end()) + below(3);
  const bool wild = maybe_spoil({&order, &packs, &starts, &sizes, &offsets, &bodies});
  Data buffer(total + !total), laid_out(rows * width, 1), values(body_bytes);
  int64_t cursor[2] = {};
  const Span<const uint8_t> place_bytes{reinterpret_cast<uint8_t*>(places.data()), rows * sizeof(SamplePlace)};
  const SampleRequest request{view(order), view(packs), place_bytes, span_of(buffer), view(starts), cursor};
  bool read = false, copied = false;
  accepts([&] { read = read_samples(*files, request, with_body, one_in(2)) == rows; });
  const bool filled = accepts([&] { fill_rows(span_of(buffer), view(starts), view(sizes), span_of(laid_out)); });
  accepts([&] {
    const auto slice = map_samples(files, request);
    copied = slice && copy_values(slice, view(offsets), view(bodies), span_of(values));
  });
  counted("request", read), counted("row", filled), counted("value", copied);
  if (wild) return;
  CHECK(filled && ((read && copied) || file.damaged));
  for (size_t row = 0, at = 0; row < rows; at += places[row++].body) {
    const SamplePlace& place = places[row];
    const uint8_t *const written = content.data() + place.start(), *const body = written + place.body_offset();
    const uint8_t* const found = laid_out.data() + row * width;
    CHECK(!read || std::equal(written, written + place.head, found));
    CHECK(!read || !with_body || std::equal(body, body + place.body, found + place.body_offset()));
    CHECK(std::all_of(found + sizes[row], found + width, [](uint8_t byte) { return !byte; }));
    CHECK(!copied || std::equal(body, body + place.body, values.data() + at));
  }
}

void fuzz_joining() {
  const Data buffer = noise(any_size(12));
  Numbers starts, stops;
  Data expected;
  for (size_t count = any_size(4); count--;) {
    starts.push_back(below(buffer.size() + 1));
    stops.push_back(starts.back() + below(buffer.size() - starts.back() + 1));
    expected.insert(expected.end(), buffer.begin() + starts.back(), buffer.begin() + stops.back());
  }
  const bool wild = maybe_spoil({&starts, &stops});
  Data out(expected.size());
  const bool joined = accepts([&] { join_ranges(view(buffer), view(starts), view(stops), span_of(out)); });
  counted("join", joined);
  CHECK(wild || (joined && out == expected));
}

void fuzz_packed_rows() {
  const size_t width = 1 + any_size(7);
  Numbers counts, sizes(1 + any_size(3)), ids, positions;
  std::vector<uint16_t> tokens;
  for (int64_t& size : sizes) {
    size_t left = width;
    for (; left && !one_in(4); ++size, left -= counts.back()) {
      counts.push_back(1 + below(left));
      for (int64_t at = 0; at < counts.back(); ++at) {
        ids.push_back(tokens.emplace_back(random_bits()));
        positions.push_back(at);
      }
    }
    ids.resize(ids.size() + left, 7);
    for (size_t at = 0; at < left; ++at) positions.push_back(at);
  }
  const auto has_loss = std::make_unique<bool[]>(tokens.size());
  const bool wild = maybe_spoil({&counts, &sizes});
  Numbers out_ids(ids.size()), labels(ids.size()), out_positions(ids.size()), segments(ids.size());
  const bool filled = accepts([&] {
    fill_packed_rows<uint16_t>(
        {view(tokens), {has_loss.get(), tokens.size()}, view(counts), view(sizes)},
        {width, 7, span_of(out_ids), span_of(labels), span_of(out_positions), span_of(segments)});
  });
  counted("tokens", filled);
  CHECK(wild || (filled && out_ids == ids && out_positions == positions && labels == Numbers(ids.size(), -100)));
}

void fuzz_heads() {
  const size_t fields = 1 + below(4), most_axes = below(4);
  std::vector<Slot> form;
  std::vector<uint32_t> words{0};
  size_t small_bytes = 0;
  for (size_t i = 0; i < fields; ++i) {
    form.push_back({int64_t(or_wild(fields - 1 - i)), 0, int64_t(or_wild(below(most_axes + 1))), one_in(2)});
    words.push_back(any_size(6));
    small_bytes += form[i].in_body ? 0 : words.back();
    words.resize(words.size() + std::min<size_t>(form[i].axes, most_axes), random_bits());
  }
  Data head = noise(one_in(4) ? any_size(7) : 4 * words.size() + small_bytes);
  std::copy_n(reinterpret_cast<uint8_t*>(words.data()), std::min(head.size(), 4 * words.size()), head.begin());

  std::vector<int64_t> table(fields * (kShape + most_axes) * 2);
  const Facts facts{table.data(), fields, kShape + most_axes, 2};
  Numbers starts{0, 0}, sizes{0, int64_t(head.size())}, packs{-1, 1}, lists{0, 1}, listed{1, 0};
  const bool wild = one_in(2) && maybe_spoil({&starts, &sizes, &packs, &lists, &listed});
  std::vector<size_t> others;
  const auto read = [&] {
    const Heads heads{span_of(head), view(starts), view(sizes), view(packs)};
    others = read_heads(heads, {view(lists), view(listed), view(form), 1}, facts);
  };
  if (!counted("head", accepts(read)) || wild) return;
  CHECK(others == std::vector<size_t>{0});
  std::map<int64_t, Slot> last_slots;  // A wild form may name a field twice.
  for (const Slot& slot : form) last_slots[slot.field] = slot;
  for (const auto& [field, slot] : last_slots) {
    const size_t offset = facts.at(field, kOffset, 1), size = facts.at(field, kSize, 1);
    CHECK(slot.in_body ? offset >= head.size() + kRecordFrame : offset + size <= head.size());
  }
}

void fuzz_checked_file(const std::string& folder) {
  const Data content = noise(any_size(15));
  const uint32_t seed = random_bits();
  std::vector<uint32_t> checksums(chunks_in(content.size()));
  crc32c_of_chunks(content.data(), content.size(), kChunkBytes, checksums.data());
  for (size_t chunk = 0; chunk < checksums.size(); ++chunk) checksums[chunk] += seed + chunk;
  Victim file(folder + "/checked", content);
  const size_t first = below(3);
  Data stored(4 * first);
  for (const uint32_t checksum : checksums) {
    for (int shift = 0; shift < 32; shift += 8) stored.push_back(checksum >> shift);
  }
  Victim sums(folder + "/checksums", stored);
  if (one_in(4)) sums.maybe_damage();
  const MappedFile mapping(file.descriptor), mapped_sums(sums.descriptor);

  std::vector<int64_t> offsets, sizes;
  const int64_t width = one_in(2) ? std::min(any_size(9), content.size()) : -1;
  Data expected;
  for (size_t count = any_size(5), end = 0; count--;) {
    const size_t size = width >= 0 ? width : std::min(any_size(10), content.size());
    const size_t offset = one_in(2) && end + size <= content.size() ? end : below(content.size() - size + 1);
    offsets.push_back(offset), sizes.push_back(size), end = offset + size;
    expected.insert(expected.end(), content.begin() + offset, content.begin() + end);
  }
  const ByteRanges ranges{offsets.data(), width >= 0 ? nullptr : sizes.data(), width, offsets.size()};

  Data out(expected.size());
  const auto copies = [&](size_t first_checksum, size_t seeds) {
    return copy_checked({mapping, mapped_sums, first_checksum, {&seed, seeds}}, ranges, span_of(out));
  };
  file.maybe_damage();
  CHECK(counted("chunks", copies(first, 1)) ? out == expected : file.damaged || sums.damaged);
  CHECK(!copies(first, 0) || content.empty());
  CHECK(!copies(or_wild(first + 1), 1) || out == expected);
  for (size_t i = 0; i < offsets.size(); ++i) offsets[i] = or_wild(offsets[i]), sizes[i] = or_wild(sizes[i]);
  counted("range", accepts([&] { copies(first, 1); }));
}

// Returns a Snappy stream with every kind of tag. `reaches` gets the place and the source of each of its copies.
Data snappy_stream(Data& output, std::vector<std::pair<int64_t, int64_t>>& reaches) {
  Data stream{0x80, 0x01};  // The size of the output is skipped.
  const auto add = [&](size_t tag, size_t number, int width) {
    stream.push_back(tag);
    for (int i = 0; i < width; ++i) stream.push_back(number >> 8 * i);
  };
  for (size_t parts = any_size(6); parts--;) {
    const size_t kind = output.empty() ? 0 : below(4);
    if (kind == 0) {
      const Data literal = noise(1 + any_size(10));
      const int width = literal.size() <= 60 ? below(5) : 2 + below(3);
      add((width ? 59 + width : literal.size() - 1) << 2, literal.size() - 1, width);
      for (Data* to : {&stream, &output}) to->insert(to->end(), literal.begin(), literal.end());
      continue;
    }
    const size_t distance = 1 + any_size(10) % output.size(), length = kind == 1 ? 4 + below(8) : 1 + below(64);
    add(kind | (kind == 1 ? (length - 4) << 2 | distance >> 8 << 5 : (length - 1) << 2), distance, 1 << (kind - 1));
    reaches.emplace_back(output.size(), output.size() - distance);
    for (size_t i = 0; i < length; ++i) output.push_back(uint8_t{output[output.size() - distance]});
  }
  return stream;
}

void fuzz_snappy() {
  Data output;
  std::vector<std::pair<int64_t, int64_t>> reaches;
  const Data stream = snappy_stream(output, reaches);
  const auto found = snappy_restarts(stream.data(), stream.size());
  CHECK(found.front().start == 0 && found.back().start == int64_t(output.size()));
  for (const SnappyLiteral& literal : found) {
    CHECK(std::equal(output.begin() + literal.start, output.begin() + literal.end, stream.begin() + literal.offset));
    CHECK(literal.latest_restart >= literal.start);
    for (const auto& [at, source] : reaches) CHECK(at < literal.end || source >= literal.latest_restart);
  }

  Data damaged(stream.begin(), stream.end() - (one_in(2) ? below(stream.size()) : 0));
  for (size_t flips = any_size(4); flips--;) damaged[below(damaged.size())] = random_bits();
  counted("snappy", accepts([&] {
            for (const SnappyLiteral& literal : snappy_restarts(damaged.data(), damaged.size())) {
              CHECK(span_of(damaged).has(literal.offset, literal.end - literal.start));
            }
          }));
}

void fuzz_whole_file(const std::string& folder) {
  const Data content = noise(any_size(14));
  const std::string path = folder + "/whole";
  const Victim file(path, content);
  const size_t size = one_in(2) ? content.size() : any_size(14);
  std::vector<char> out(size + 1);
  CHECK(counted("file", read_whole_file(path, out.data(), size)) == (size == content.size()));
  CHECK(size != content.size() || !size || !std::memcmp(out.data(), content.data(), size));
  CHECK(!read_whole_file(one_in(2) ? folder : path + '\0', out.data(), size));
}

}  // namespace

int main(int count, char** arguments) {
  CHECK(count == 4);
  random_bits.seed(std::atoi(arguments[1]));
  for (int round = std::atoi(arguments[2]); round > 0; --round) {
    fuzz_checksums();
    fuzz_streaming_copy();
    fuzz_packs(arguments[3]);
    fuzz_requests(arguments[3]);
    fuzz_joining();
    fuzz_packed_rows();
    fuzz_heads();
    fuzz_snappy();
    fuzz_checked_file(arguments[3]);
    fuzz_whole_file(arguments[3]);
  }
  for (const auto& [kind, counts] : verdicts) std::printf("%s %d %d\n", kind.c_str(), counts.first, counts.second);
}
