// Entropy decoding of sequential Huffman JPEGs, which is where most of a decode's time would go.
//
// A seek index, or else a walk of the whole scan, finds where each row of a window starts. The same decoder takes it
// from there, so the two ways cannot differ in their pixels, and a file's verdict does not depend on its crop.
#pragma once

#include "decoder.h"
#include "progressive.h"
#include "scan.h"
#include "stream.h"
#include "walker.h"

namespace feedline {

// One thread's tables and working memory. Every method throws BadSample.
class Entropy {
 public:
  Codes codes;  // For the scans that are given to it.
  ProgressiveDecoder progressive;
  Instructions instructions = best_instructions();

  void verify(const Scan& scan);
  std::vector<uint8_t> index(Bytes file, const Scan& scan);

  // Gives `sink` the MCUs in `window`, and perhaps some to the left of it. True if `seek_index` served.
  bool decode(Bytes file, Bytes seek_index, const Scan& scan, Region window, BlockSink& sink);

  // For the GPU, which decodes by itself: leaves short runs over the same MCUs in `runs`, and their bits in `stream`.
  void find_short_runs(Bytes file, Bytes seek_index, const Scan& scan, Region window);
  const std::vector<Run>& runs() const { return runs_; }
  const Stream& stream() const { return stream_; }

  void trim();

 private:
  void walk_to(const Scan& scan, Region window, Runs length);

  Stream stream_;
  Walker walker_;
  Decoder decoder_;
  std::vector<Run> runs_;
};

}  // namespace feedline
