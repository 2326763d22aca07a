// The passes of one image, and what each of them reads.
#pragma once

#include <vector>

#include "device/sampler.h"
#include "orientation.h"
#include "picture.h"

namespace feedline {

constexpr int kPassWidth = 13;

// A pass on an input of known size.
struct Pass {
  Sampler rows, columns;
  Region input() const { return {rows.input(), columns.input()}; }
};

struct JpegSource {
  Bytes file;
  Orientation orientation;
  int reduction = 1;   // As Recipe::check_reduction allows.
  Bytes seek_index{};  // Passed over unless it is this file's.
};

struct JpegPlan {
  std::vector<Pass> passes;
  Region region;  // What they read of the picture as it is stored, and reduced.
};

class Recipe {
 public:
  // `numbers` holds kPassWidth for each pass, laid out as in kernels/interface.py. Throws std::invalid_argument.
  Recipe(const int32_t* numbers, size_t count, Canvas out);

  // Throws unless `reduction` is 1, or is 2, 4 or 8 and leaves the first window no smaller than its resized size.
  void check_reduction(int reduction) const;

  // Each pass makes only what the next one reads. These throw BadSample.
  std::vector<Pass> plan(Grid rows, Grid columns) const;
  JpegPlan plan(const JpegSource& source, int stored_height, int stored_width) const;

  Canvas out() const { return out_; }

 private:
  struct Axes {
    Axis rows, columns;
  };

  std::vector<Axes> passes_;
  Canvas out_;
};

}  // namespace feedline
