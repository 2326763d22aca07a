#include "entropy.h"

#include "seek_index.h"

namespace feedline {
namespace {

// About what lies between the marks of a seek index.
constexpr int kBlocksInShortRun = 12;
static_assert(kBlocksInShortRun >= kMaxBlocks);

}  // namespace

void Entropy::verify(const Scan& scan) {
  stream_.read(scan);
  walker_.walk(scan, stream_, instructions);
}

std::vector<uint8_t> Entropy::index(Bytes file, const Scan& scan) {
  return make_seek_index(file, scan, stream_, walker_, instructions);
}

bool Entropy::decode(Bytes file, Bytes seek_index, const Scan& scan, Region window, BlockSink& sink) {
  if (seek(seek_index, file, scan, window, Runs::kLong, stream_, runs_) &&
      decoder_.decode(scan, stream_, runs_, sink, instructions)) {
    return true;
  }
  walk_to(scan, window, Runs::kLong);
  if (!decoder_.decode(scan, stream_, runs_, sink, instructions)) throw BadSample("truncated", kEndsEarly);
  return false;
}

void Entropy::find_short_runs(Bytes file, Bytes seek_index, const Scan& scan, Region window) {
  if (!seek(seek_index, file, scan, window, Runs::kShort, stream_, runs_)) walk_to(scan, window, Runs::kShort);
}

void Entropy::walk_to(const Scan& scan, Region window, Runs length) {
  verify(scan);
  runs_.clear();
  const int longest = length == Runs::kShort ? kBlocksInShortRun / scan.block_count : scan.columns;
  for (int row = window.rows.start; row < window.rows.end(); ++row) {
    const int row_start = row * scan.columns, last = row_start + window.columns.end();
    for (int mcu = row_start + window.columns.start, stop; mcu < last; mcu = stop) {
      stop = std::min({scan.end_of_interval(mcu), last, mcu + longest});
      runs_.push_back({walker_.mark(mcu), row, {mcu - row_start, stop - mcu}});
    }
  }
}

void Entropy::trim() {
  progressive.trim();
  stream_.trim();
  walker_.trim();
  trim_vector(runs_);
}

}  // namespace feedline
