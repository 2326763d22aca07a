#include "seek_index.h"

#include "checksum.h"

namespace feedline {
namespace {

constexpr size_t kChecksumSize = 8, kVersionAt = 8, kSpacingAt = 10, kHeaderSize = 12, kMarkSize = 10;
constexpr int kStoredComponents = 3;

constexpr size_t kMostPercentOfFile = 7;
// Closer marks than these limits allow would save next to nothing.
constexpr int kLeastSpacing = 2;
constexpr size_t kMostMarksInRow = 32;

template <class Number>
Number load(const uint8_t* at) {
  uint64_t number = 0;
  for (size_t i = 0; i < sizeof(Number); ++i) number |= uint64_t{at[i]} << 8 * i;
  return static_cast<Number>(number);
}

template <class Number>
void store(uint8_t* at, Number number) {
  for (size_t i = 0; i < sizeof(Number); ++i) at[i] = static_cast<uint8_t>(number >> 8 * i);
}

// In place, since a copy of numbers that were just stored one by one would stall the processor for each mark.
void load_dc(const uint8_t* at, Mark& mark) {
  for (int i = 0; i < kStoredComponents; ++i) mark.dc[i] = load<uint16_t>(at + 4 + 2 * i);
}

void store_mark(uint8_t* at, const Mark& mark) {
  store(at, mark.position);
  for (int i = 0; i < kStoredComponents; ++i) store(at + 4 + 2 * i, mark.dc[i]);
}

uint64_t checksum_of(Bytes file, Bytes index) {
  return checksum({index.data + kChecksumSize, index.size - kChecksumSize}, checksum(file, 0));
}

size_t size_of_index(const Scan& scan, int spacing) {
  return kHeaderSize + kMarkSize * scan.rows * divide_up(scan.columns, spacing);
}

}  // namespace

std::vector<uint8_t> make_seek_index(Bytes file, const Scan& scan, Stream& stream, Walker& walker,
                                     Instructions instructions) {
  const size_t room = std::max(file.size * kMostPercentOfFile / 100, kHeaderSize) - kHeaderSize;
  const int marks_in_row = static_cast<int>(std::min(room / kMarkSize / scan.rows, kMostMarksInRow));
  if (marks_in_row == 0) return {};
  const int spacing = std::max(divide_up(scan.columns, marks_in_row), kLeastSpacing);

  std::vector<Stream::Origin> origins;
  stream.read(scan, &origins);
  walker.walk(scan, stream, instructions);

  std::vector<uint8_t> index(size_of_index(scan, spacing));
  store<uint16_t>(&index[kVersionAt], kSeekIndexVersion);
  store(&index[kSpacingAt], static_cast<uint16_t>(spacing));
  uint8_t* next = index.data() + kHeaderSize;
  auto origin = origins.begin();
  for (int row = 0; row < scan.rows; ++row) {
    for (int column = 0; column < scan.columns; column += spacing, next += kMarkSize) {
      Mark mark = walker.mark(row * scan.columns + column);
      while (origin + 1 != origins.end() && origin[1].in_stream <= mark.position / 8) ++origin;
      mark.position += (origin->in_data - origin->in_stream) * 8;
      store_mark(next, mark);
    }
  }
  seal_seek_index(file, index);
  return index;
}

void seal_seek_index(Bytes file, std::vector<uint8_t>& index) {
  store(index.data(), checksum_of(file, {index.data(), index.size()}));
}

bool seek(Bytes index, Bytes file, const Scan& scan, Region window, Runs length, Stream& stream,
          std::vector<Run>& runs) {
  if (index.size < kHeaderSize || load<uint16_t>(index.data + kVersionAt) != kSeekIndexVersion) return false;
  const int spacing = load<uint16_t>(index.data + kSpacingAt);
  if (spacing == 0 || index.size != size_of_index(scan, spacing)) return false;
  if (load<uint64_t>(index.data) != checksum_of(file, index)) return false;

  const int marks_in_row = divide_up(scan.columns, spacing);
  const auto place_of = [&](int row, int mark) { return kHeaderSize + kMarkSize * (row * marks_in_row + mark); };
  const int left_mark = window.columns.start / spacing, right_mark = divide_up(window.columns.end(), spacing);
  const int marks_in_piece = length == Runs::kShort ? 1 : right_mark - left_mark;

  // A piece may share its last byte with the next one, and no more.
  stream.clear(scan.data.size + size_t{1} * window.rows.size * (right_mark - left_mark));
  runs.clear();
  size_t taken = 0;
  const auto add_piece = [&](int row, int left, int right) {
    const uint8_t* const mark = index.data + place_of(row, left);
    const size_t after = place_of(row, right), begin = load<uint32_t>(mark) / 8;
    const size_t end = after < index.size ? load<uint32_t>(index.data + after) / 8 + 1 : scan.data.size;
    if (begin + 1 < taken || begin >= end || end > scan.data.size) return false;
    taken = end;

    const int row_start = row * scan.columns, first = row_start + left * spacing;
    const int last = row_start + std::min(right * spacing, window.columns.end());
    size_t marker = stream.markers().size();
    uint32_t position = stream.bits() + load<uint32_t>(mark) % 8;
    stream.append(scan, begin, end, scan.interval_of(first));
    for (int mcu = first;;) {
      const int stop = std::min(scan.end_of_interval(mcu), last);
      if (stop > row_start + window.columns.start) {
        Run& run = runs.emplace_back();
        run.start.position = position;
        if (mcu == first) load_dc(mark, run.start);  // After a restart they are zero.
        run.row = row;
        run.columns = {mcu - row_start, stop - mcu};
      }
      if (stop == last) return true;
      if (marker == stream.markers().size()) return false;
      position = stream.markers()[marker++];
      mcu = stop;
    }
  };
  for (int row = window.rows.start; row < window.rows.end(); ++row) {
    for (int left = left_mark; left < right_mark; left += marks_in_piece) {
      if (!add_piece(row, left, left + marks_in_piece)) return false;
    }
  }
  stream.close();
  return true;
}

}  // namespace feedline
