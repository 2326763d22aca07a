#include "entropy.h"

#include "seek_index.h"

namespace feedline {

void Entropy::verify(const Scan& scan) {
  stream_.read(scan);
  walker_.walk(scan, stream_, instructions);
}

std::vector<uint8_t> Entropy::index(Bytes file, const Scan& scan) {
  return make_seek_index(file, scan, stream_, walker_, instructions);
}

bool Entropy::decode(Bytes file, Bytes seek_index, const Scan& scan, Region window, BlockSink& sink) {
  runs_.clear();
  if (seek(seek_index, file, scan, window, stream_, runs_) &&
      decoder_.decode(scan, stream_, runs_, sink, instructions)) {
    return true;
  }

  verify(scan);
  runs_.clear();
  for (int row = window.rows.start; row < window.rows.end(); ++row) {
    const int row_start = row * scan.columns, last = row_start + window.columns.end();
    for (int mcu = row_start + window.columns.start, stop; mcu < last; mcu = stop) {
      stop = std::min(scan.end_of_interval(mcu), last);
      runs_.push_back({walker_.mark(mcu), row, {mcu - row_start, stop - mcu}});
    }
  }
  if (!decoder_.decode(scan, stream_, runs_, sink, instructions)) throw BadSample("truncated", kEndsEarly);
  return false;
}

void Entropy::trim() {
  stream_.trim();
  walker_.trim();
  trim_vector(runs_);
}

}  // namespace feedline
