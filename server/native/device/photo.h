// All that the GPU is told of one photo. gpu_plan.cpp writes it, with the addresses of the GPU's memory.
#pragma once

#include "codebook.h"
#include "plane_shape.h"
#include "sampler.h"

namespace feedline::gpu {

// Every buffer is reached through one of these, so a mistake stops the kernel and never spoils another photo.
template <class Item>
struct Array {
  Item* data;
  int size;

  Item& operator[](int index) const {
    expect(static_cast<unsigned>(index) < static_cast<unsigned>(size));
    return data[index];
  }

  Array part(int start, int count) const {
    expect(start >= 0 && count >= 0 && count <= size - start);
    return {data + start, count};
  }

 private:
  static void expect(bool holds) {
#ifdef __CUDACC_RTC__
    if (!holds) __trap();
#else
    if (!holds) __builtin_trap();
#endif
  }
};

struct Plane {
  PlaneShape shape;
  int channel;              // Its place among the file's components.
  uint16_t quantizers[64];  // Row by row.
  Array<Codebook> codes;    // For DC, and for AC.
  Array<uint8_t> samples;
};

// Where RGB pixels lie in a buffer, in bytes. The steps of a mirrored picture are negative.
struct Strides {
  int corner, down, right;
};

// One axis of one pass.
struct Resize {
  Sampler sampler;
  bool down;
  int first_input;  // The one that `in` begins with, along that axis.
  Array<uint8_t> in;
  Strides strides;
  Array<uint8_t> out;
  int out_width;

  Array<Span> taps;        // For each output, the inputs that it sums.
  Array<int16_t> weights;  // `widest` for each output.
  int widest;
};

enum class Colours { kGrey, kYCbCr, kRgb };

struct Photo {
  Array<uint32_t> stream;  // The bytes of a `Stream`.
  Array<Run> runs;
  Region window;  // The MCUs that the planes hold.
  Region region;  // The pixels that are wanted, from the window's corner.
  Colours colours;
  Array<Plane> planes;  // In the order of the scan.
  Array<uint8_t> pixels;
  Array<Resize> resizes;  // The last one writes the output.
  uint8_t* declined;      // Set if the output is not to be used, which leaves the photo to the CPU.
};

}  // namespace feedline::gpu
