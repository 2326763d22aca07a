// compare_loops NAME...: those versions of the pixel loops against plain code, on random input. It needs no libjpeg, so
// that it can be built for any processor. Buffers are no larger than pixel_loops.h asks, for a sanitizer to watch.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "device/convert.h"
#include "device/idct.h"
#include "pixel_loops.h"

using namespace feedline;

namespace {

using Buffer = std::vector<uint8_t>;

std::mt19937 generator;

int between(int low, int high) { return low + static_cast<int>(generator() % static_cast<unsigned>(high - low + 1)); }

// Many bytes are 0 or 255, which is what makes sums overflow.
Buffer noise(int size) {
  Buffer bytes(size);
  for (uint8_t& byte : bytes) byte = to_byte(between(-128, 383));
  return bytes;
}

bool resizes_alike(const PixelLoops& loops) {
  const int inputs = between(1, between(0, 3) ? 60 : 300), other = between(1, 50), resized = between(1, 60);
  const Axis axis{{between(-3, inputs - 1), between(1, inputs + 3)},
                  resized,
                  {between(-2, 2), between(1, resized + 2)},
                  between(0, 1) == 1,
                  static_cast<Interpolation>(between(0, 2))};
  const Taps taps = plan_taps(Sampler(axis, {inputs}, {0, axis.kept.size}));
  const int from = taps.input.size, to = taps.outputs();
  const Buffer in = noise(from * other * kChannels);
  const auto resize = [&](const PixelLoops& with) {
    Buffer across(to * other * kChannels), down(across.size());
    with.across({in.data(), other, from, from * kChannels}, taps, {across.data(), other, to, to * kChannels});
    with.down({in.data(), from, other, other * kChannels}, taps, {down.data(), to, other, other * kChannels});
    return std::pair(across, down);
  };
  return resize(loops) == resize(kPortableLoops);
}

bool upsamples_alike(const PixelLoops& loops) {
  const Stretch stretches[] = {{2, 2, true}, {2, 1, true}, {1, 2, true}, {4, 1, false}};
  const Stretch stretch = stretches[between(0, 3)];
  const int count = between(3, 200), columns = count + kSpareSamples, y = between(0, 2);
  Buffer samples = noise(3 * columns), out(columns * stretch.across);
  gpu::Plane plane{};
  plane.shape = {8, 1, 1, stretch, 3, columns, 3, count};
  plane.samples = {samples.data(), 3 * columns};
  const uint8_t *near = &samples[y / stretch.down * columns], *far = &samples[plane.shape.far_row(y) * columns];
  loops.upsample(stretch, {near, far, y == 1, count}, out.data());
  for (int x = 0; x < count * stretch.across; ++x) {
    if (out[x] != gpu::upsample(plane, y, x)) return false;
  }
  return true;
}

// Blocks that the GPU's code takes must come out as there, and one that overflows halfway must be refused.
bool transforms_alike(const PixelLoops& loops) {
  constexpr int kMost = 5, kStep = 3;
  const int count = between(1, kMost), wild = between(0, 4) ? -1 : between(0, count - 1);
  Block blocks[kMost * kStep] = {}, quantizers;
  for (int16_t& quantizer : quantizers) quantizer = static_cast<int16_t>(between(1, 8));
  Buffer expected(64 * count), out(expected.size());
  gpu::Plane plane{};
  plane.shape.columns = 8 * count;
  plane.samples = {expected.data(), 64 * count};
  for (int i = 0; i < count; ++i) {
    Block &block = blocks[i * kStep], dequantized;
    do {
      for (int k = 0, reach = 1 << between(0, 6); k < 64; ++k) {
        block[kPairedLayout[k]] = static_cast<int16_t>(between(-reach, reach));
        dequantized[k] = static_cast<int16_t>(block[kPairedLayout[k]] * quantizers[kPairedLayout[k]]);
      }
    } while (!gpu::inverse_dct<8>(dequantized, plane, 8 * i));
    const int place = between(0, 63);
    if (i == wild) block[place] = static_cast<int16_t>(8000 / quantizers[place]);
  }
  const bool done = loops.inverse_dct({blocks, count, kStep, out.data(), 8, 8 * count}, quantizers);
  return wild < 0 ? done && out == expected : !done;
}

// Every pair of chroma values comes up in 256 rounds.
bool converts_alike(const PixelLoops& loops, int round) {
  const int count = between(256, 320), size = count + kSpareSamples;
  const Buffer luma = noise(size), cb(size, static_cast<uint8_t>(round));
  Buffer cr(size), out(size * kChannels);
  for (int x = 0; x < size; ++x) cr[x] = static_cast<uint8_t>(x);
  loops.to_rgb(luma.data(), cb.data(), cr.data(), count, out.data());
  for (int x = 0; x < count; ++x) {
    constexpr int kWeights[][2] = {{0, 91881}, {-22554, -46802}, {116130, 0}};
    for (int c = 0; c < kChannels; ++c) {
      const int shift = (kWeights[c][0] * (cb[x] - 128) + kWeights[c][1] * (cr[x] - 128) + (1 << 15)) >> 16;
      if (out[x * kChannels + c] != to_byte(luma[x] + shift)) return false;
    }
  }
  return true;
}

}  // namespace

// Prints the name of each version that passed.
int main(int count, char** names) {
  for (const Instructions instructions : {Instructions::kAvx2, Instructions::kAvx512, Instructions::kNeon}) {
    const PixelLoops& loops = loops_for(instructions);
    if (std::find(names + 1, names + count, std::string(loops.name)) == names + count) continue;
    for (int round = 0; round < 1024; ++round) {
      const char* fault = !resizes_alike(loops)                           ? "resize"
                          : !upsamples_alike(loops)                       ? "upsampling"
                          : !transforms_alike(loops)                      ? "inverse DCT"
                          : loops.to_rgb && !converts_alike(loops, round) ? "colour conversion"
                                                                          : nullptr;
      if (!fault) continue;
      std::fprintf(stderr, "round %d: the %s of %s differs\n", round, fault, loops.name);
      return 1;
    }
    std::puts(loops.name);
  }
}
