// Cuts, resizes and mirrors, an axis at a time.
#pragma once

#include "photo.h"

namespace feedline::gpu {

// Works out the taps of all of a photo's resizes, with a thread for each output row or column.
struct Weigh {
  static int items(const Photo& photo, int) {
    int outputs = 0;
    for (int step = 0; step < photo.resizes.size; ++step) outputs += photo.resizes[step].taps.size;
    return outputs;
  }

  static void work(const Photo& photo, int, int item) {
    int step = 0, output = item;
    while (output >= photo.resizes[step].taps.size) output -= photo.resizes[step++].taps.size;
    const Resize& resize = photo.resizes[step];
    const Range support = resize.sampler.support(output);
    resize.taps[output] = resize.sampler.visible(support);
    resize.sampler.weigh(output, support, resize.weights.part(output * resize.widest, resize.widest));
  }
};

// One of those resizes, with a thread for each pixel that it makes.
struct Resample {
  static int items(const Photo& photo, int step) { return photo.resizes[step].out.size / kChannels; }

  static void work(const Photo& photo, int step, int item) {
    const Resize& resize = photo.resizes[step];
    const auto [corner, down, right] = resize.strides;
    const int y = item / resize.out_width, x = item % resize.out_width, output = resize.down ? y : x;
    const int line = corner + (resize.down ? x * right : y * down), stride = resize.down ? down : right;
    const Span taps = resize.taps[output];
    const Array<uint8_t> in = resize.in;
    const Array<int16_t> weights = resize.weights.part(output * resize.widest, taps.size);

    int sums[kChannels] = {kWeightOne / 2, kWeightOne / 2, kWeightOne / 2};
    for (int tap = 0, input = taps.start - resize.first_input; tap < weights.size; ++tap, ++input) {
      const Array<uint8_t> pixel = in.part(line + input * stride, kChannels);
      for (int channel = 0; channel < kChannels; ++channel) sums[channel] += pixel[channel] * weights[tap];
    }
    const Array<uint8_t> pixel = resize.out.part(item * kChannels, kChannels);
    for (int channel = 0; channel < kChannels; ++channel) pixel[channel] = to_byte(sums[channel] >> kWeightBits);
  }
};

}  // namespace feedline::gpu
