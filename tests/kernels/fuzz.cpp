// fuzz SEED ROUNDS FILE...: damaged JPEGs, damaged seek indexes, wild passes and wild operations through the
// native code. test_sanitizers.py builds it.
//
// Besides not crashing, a file must get one verdict whatever the crop, and what the fast paths accept must come out as
// it does without them. No seek index may change a pixel, unless its checksum was forged. What the device code
// decodes must have the native bytes; it checks each index against the bounds of its buffer, and traps.
#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>

#include "colour.h"
#include "gpu_plan.h"
#include "header.h"
#include "jpeg.h"
#include "painter.h"
#include "render.h"
#include "seek_index.h"
#include "yuv.h"

using namespace feedline;

namespace {

using Buffer = std::vector<uint8_t>;
using Passes = std::vector<int32_t>;

std::mt19937 generator;
int round_number, decoded_by_device_code, progressive_by_us;

int between(int low, int high) { return low + static_cast<int>(generator() % static_cast<unsigned>(high - low + 1)); }

constexpr FastPaths kPlain{Instructions::kPortable, false};

// Of those that this processor has.
Instructions any_instructions() {
  const Instructions best = best_instructions();
  if (between(0, 3) == 0) return Instructions::kPortable;
  return includes_avx2(best) && between(0, 1) ? Instructions::kAvx2 : best;
}

void expect(bool holds, const char* what) {
  if (holds) return;
  std::cerr << "round " << round_number << ": " << what << "\n";
  std::exit(1);
}

Buffer damaged(Buffer file) {
  for (int edits = between(0, 3); edits > 0 && file.size() > 1; --edits) {
    const int last = static_cast<int>(file.size()) - 1;
    const int index = between(0, between(0, 2) ? last : std::min(last, 700));  // The tables lie near the start.
    const auto at = file.begin() + index;
    switch (between(0, 5)) {
      case 0:
        *at = static_cast<uint8_t>(between(0, 255));
        break;
      case 1:
        *at ^= static_cast<uint8_t>(1 << between(0, 7));
        break;
      case 2:
        file.erase(at, at + std::min(between(1, 60), last - index));
        break;
      case 3:
        file.insert(at, between(1, 300), static_cast<uint8_t>(between(0, 255)));
        break;
      case 4:
        file.insert(at, {0xFF, static_cast<uint8_t>(between(0xC0, 0xDF))});
        break;
      case 5:
        file.erase(at, file.end() - std::min(between(0, 1) * 2, last - index));
        break;
    }
  }
  return Buffer(file.begin(), file.end());  // With no spare capacity, in which a stray read would go unseen.
}

// Of the same size, which is the first thing that is checked.
Buffer overwritten(Buffer index) {
  for (int edits = between(1, 4); edits > 0; --edits) {
    uint8_t& byte = index[between(8, static_cast<int>(index.size()) - 1)];
    byte = static_cast<uint8_t>(between(0, 1) ? byte + between(-9, 9) : between(0, 255));
  }
  return index;
}

Bytes bytes_of(const Buffer& buffer) { return {buffer.data(), buffer.size()}; }

Passes random_passes(int height, int width, int reduction = 1) {
  const auto wild = [](int usual, int extreme) { return between(0, 60) ? usual : extreme; };
  Passes passes(kPassWidth * between(1, 3));
  for (int axis = 0; axis < 2; ++axis) {
    int size = axis ? width : height;
    for (size_t at = axis; at < passes.size(); at += kPassWidth) {
      int32_t* n = &passes[at];
      n[0] = wild(between(-4, size - 1), between(0, 1) ? INT_MIN : INT_MAX);
      n[2] = wild(between(1, size + 4), between(0, 1) ? 5000 : INT_MAX);
      n[4] = wild(between(0, 3) ? between(1, 80) : n[2], INT_MAX);
      n[6] = wild(between(0, 1) ? 0 : between(-4, 20), between(0, 1) ? INT_MIN : INT_MAX - 40);
      n[8] = size = between(1, 80);
      n[10] = between(0, 1);
      n[12 - axis] = between(0, 2);
      if (n[2] == INT_MAX && n[4] != INT_MAX) n[4] = 1;  // Refused at once. A little less would only be slow.
    }
    if (reduction == 1) continue;
    passes[2 + axis] = std::max(passes[2 + axis], reduction);
    passes[4 + axis] = std::min(passes[4 + axis], passes[2 + axis] == INT_MAX ? 1 : passes[2 + axis] / reduction);
  }
  return passes;
}

struct Outcome {
  std::string fault;
  Buffer pixels;

  bool operator==(const Outcome& other) const { return fault == other.fault && pixels == other.pixels; }
};

// A new Renderer each time, so that its buffers are no larger than this image needs.
template <class Draw>
Outcome attempt(const Passes& passes, Draw draw) {
  const int height = passes.end()[-5], width = passes.end()[-4];
  Buffer pixels(static_cast<size_t>(height) * width * kChannels);
  const Recipe recipe(passes.data(), passes.size() / kPassWidth, {pixels.data(), height, width, width * kChannels});
  try {
    draw(*std::make_unique<Renderer>(), recipe);
    return {"", pixels};
  } catch (const BadSample& bad) {
    return {bad.reason, {}};
  }
}

// Nothing if the file is left to the CPU. The memory still holds what earlier files put there.
std::optional<Buffer> with_device_code(const JpegSource& source, const Passes& passes) {
  static Buffer staging(1 << 18), device(1 << 22);
  static Entropy entropy;
  gpu::Plan plan({staging.data(), staging.size(), reinterpret_cast<uintptr_t>(device.data()), device.size()});
  bool decoded = false;
  const Outcome outcome = attempt(passes, [&](Renderer&, const Recipe& recipe) {
    if (plan.add(source, recipe, entropy) != gpu::Plan::Outcome::kTaken) return;
    plan.run_as_loops();
    decoded = !plan.declined(0);
  });
  return decoded ? std::optional(outcome.pixels) : std::nullopt;
}

void fuzz_pixels() {
  const int height = between(1, 40), width = between(1, between(0, 1) ? 6 : 200);
  Buffer pixels(static_cast<size_t>(height) * width * kChannels);
  for (uint8_t& byte : pixels) byte = static_cast<uint8_t>(generator());
  const Passes passes = random_passes(height, width);
  const auto render = [&](FastPaths fast) {
    return attempt(passes, [&](Renderer& renderer, const Recipe& recipe) {
      renderer.render_pixels({pixels.data(), height, width, width * kChannels}, recipe, fast);
    });
  };
  expect(render({any_instructions()}).pixels == render(kPlain).pixels, "the resamplers differ");

  Buffer strip;
  const auto rows_of = [&](Span rows) {
    const auto top = pixels.begin() + rows.start * width * kChannels;
    strip = Buffer(top, top + rows.size * width * kChannels);
    return Picture{strip.data(), rows.size, width, width * kChannels};
  };
  const Outcome fetched = attempt(passes, [&](Renderer& renderer, const Recipe& recipe) {
    renderer.render_rows(height, width, rows_of, recipe, {any_instructions()});
  });
  expect(fetched == render(kPlain), "fetching the rows changed the outcome");
}

void fuzz_frame() {
  const int height = between(1, 40), width = between(1, between(0, 1) ? 6 : 200);
  const int depth = between(0, 1) ? 8 : between(9, YuvFrame::kMaxDepth), bytes = depth > 8 ? 2 : 1;
  const auto any_grid = [] { return ChromaGrid{between(0, 2) > 0, between(0, 2)}; };
  YuvFrame frame{{}, {}, height, width, depth, any_grid(), any_grid(), 0.2627, 0.0593, between(0, 1) == 1};
  std::array<Buffer, 3> planes;
  for (int i = 0; i < 3; ++i) {
    frame.strides[i] = (i ? frame.across.samples(width) : width) * bytes;
    planes[i] = Buffer(frame.strides[i] * (i ? frame.down.samples(height) : height));
    for (size_t at = 0; at < planes[i].size(); ++at) {
      planes[i][at] = between(0, at % bytes ? (1 << (depth - 8)) - 1 : 255);
    }
    frame.planes[i] = planes[i].data();
  }
  const Orientation orientation(between(1, 8));
  const Passes passes = random_passes(height, width);
  const Outcome cropped = attempt(passes, [&](Renderer& renderer, const Recipe& recipe) {
    renderer.render_yuv(frame, orientation, recipe, {any_instructions()});
  });
  const Outcome from_whole = attempt(passes, [&](Renderer& renderer, const Recipe& recipe) {
    Scratch converted, turned;
    const Picture whole = frame.pixels({{0, height}, {0, width}}, converted, Instructions::kPortable);
    renderer.render_pixels(orientation.is_upright() ? whole : orientation.set_upright(whole, turned), recipe, kPlain);
  });
  expect(cropped == from_whole, "converting only a region of a frame changed the outcome");
}

// Most of them make sense. The others must be refused or do no harm.
std::vector<double> random_operation(int height, int width) {
  const auto about = [](double reach) { return between(-1000, 1000) * reach / 1000; };
  const auto kind = static_cast<Kind>(between(0, static_cast<int>(Kind::kNoise)));
  std::vector<double> numbers{static_cast<double>(kind), 3 + about(3)};
  if (kind == Kind::kBlur) numbers.insert(numbers.end(), {64 + about(63), 5 + about(5)});
  if (kind == Kind::kErase || kind == Kind::kNoise) {
    const int top = between(0, height), left = between(0, width);
    numbers = {numbers[0], 1.0 * top, 1.0 * left, 1.0 * between(0, height - top), 1.0 * between(0, width - left)};
  }
  if (kind == Kind::kWarp) {
    numbers = {numbers[0], about(2), about(2), about(width), about(2), about(2), about(height)};
    if (between(0, 3) == 0) numbers = {numbers[0], 1, 0, std::round(about(2 * width)), 0, 1, std::round(about(height))};
    numbers.insert(numbers.end(), {1.0 * height, 1.0 * width, 1, 2, 3, 1.0 * between(1, 4)});
  }
  numbers.resize(kOperationWidth, 255);
  const double extremes[] = {NAN, INFINITY, -1, 0, 256, 1e6, 0x1p32, 0x1p38, -0x1p38, 1e300};
  if (between(0, 3) == 0) numbers[between(0, between(1, kOperationWidth - 1))] = extremes[between(0, 9)];
  return numbers;
}

void fuzz_painter() {
  const int height = between(1, 12), width = between(1, between(0, 1) ? 4 : 70);
  std::vector<double> numbers;
  for (int left = between(1, 3); left > 0; --left) {
    for (const double number : random_operation(height, width)) numbers.push_back(number);
  }
  const Operations operations{numbers.data(), numbers.size() / kOperationWidth};
  const int bytes = 1 << between(0, 3);
  Buffer pixels(static_cast<size_t>(height) * width * kChannels), mask(pixels.size() / kChannels * bytes);
  for (uint8_t& byte : pixels) byte = static_cast<uint8_t>(between(0, 1) * generator());

  const auto painted = [&](Instructions instructions) {
    Buffer out = pixels;
    const Canvas canvas{out.data(), height, width, width * kChannels};
    Painter().paint(finished(canvas), operations, canvas, instructions);
    return out;
  };
  try {
    const Canvas canvas{mask.data(), height, width, width * bytes};
    Painter().move(finished(canvas), operations, canvas, bytes_of(Buffer(bytes)));
    expect(painted(best_instructions()) == painted(Instructions::kPortable), "the painters differ");
  } catch (const std::invalid_argument&) {
  }

  const int channels = between(0, 1) ? 1 : kChannels;
  Buffer table(256 * channels * bytes), items(mask.size() * channels);
  look_up({pixels.data(), height, width, width * kChannels}, {table.data(), channels, bytes}, items.data());
}

Buffer index_of(const Buffer& file) {
  try {
    return std::make_unique<Renderer>()->index_jpeg(bytes_of(file));
  } catch (const BadSample&) {
    return {};
  }
}

bool is_progressive_and_ours(Bytes file) {
  static Entropy entropy;
  Scratch scratch;
  Jpeg jpeg(file, 1, &entropy);
  if (!jpeg.info().progressive_mode) return false;
  jpeg.decode({{0, 1}, {0, 1}}, {}, scratch);
  return jpeg.decoded_by_us();
}

// Whether the file was accepted. `foreign` is the index of the file before it was damaged, or of another.
bool fuzz_jpeg(const Buffer& file, const Buffer& foreign) {
  const Bytes bytes = bytes_of(file);
  const std::optional<PlainHeader> plain = read_plain_header(bytes);
  int height, width;
  try {
    const Jpeg header(bytes, 1, nullptr);
    height = header.height();
    width = header.width();
  } catch (const BadSample&) {
    return false;
  }
  expect(!plain || plain->height * plain->width == height * width, "the header was read in two ways");
  if (height * width > 1 << 20) return false;

  const Orientation orientation(between(1, 8));
  const int reduction = between(0, 1) ? 1 : 1 << between(1, 3);
  bool served = false;
  const auto render = [&](const Passes& passes, FastPaths fast, const Buffer& index = {}) {
    return attempt(passes, [&](Renderer& renderer, const Recipe& recipe) {
      recipe.check_reduction(reduction);
      served = renderer.render_jpeg({bytes, orientation, reduction, bytes_of(index)}, recipe, fast);
    });
  };
  const Passes passes = random_passes(height, width, reduction);
  const Outcome cropped = render(passes, {any_instructions()});
  if (cropped.fault == "too_large") return false;
  const int side = std::max({height, width, 72});
  const Passes whole{0, 0, side, side, 9, 9, 0, 0, 9, 9, 0, 0, 0};
  expect(cropped.fault == render(whole, {}).fault, "the crop changed the verdict");

  static Renderer reused;  // With the tables of earlier files in it.
  const auto again = [&](Renderer&, const Recipe& recipe) {
    reused.render_jpeg({bytes, orientation, reduction}, recipe, {});
  };
  expect(cropped == attempt(passes, again), "an earlier file changed the outcome");

  const Buffer index = index_of(file);
  const auto forge = [&](Buffer forged) {
    seal_seek_index(bytes, forged);
    render(between(0, 1) ? passes : whole, {}, forged);
    with_device_code({bytes, orientation, reduction, bytes_of(forged)}, between(0, 1) ? passes : whole);
  };
  const auto on_device = [&](const Buffer& given) {
    return with_device_code({bytes, orientation, reduction, bytes_of(given)}, passes);
  };
  const std::optional<Buffer> decoded = on_device(foreign);
  expect(!decoded || (cropped.fault.empty() && cropped.pixels == *decoded), "the device code differs");
  expect(index.empty() || on_device(index) == decoded, "the index changed what the device code makes");
  decoded_by_device_code += decoded.has_value();
  if (!foreign.empty()) {
    expect(cropped == render(passes, {}, foreign), "a foreign index changed the outcome");
    forge(foreign);
  }
  if (!index.empty()) {
    expect(cropped == render(passes, {any_instructions()}, index) && served, "the index changed the outcome");
    expect(cropped == render(passes, {}, damaged(overwritten(index))), "a damaged index changed the outcome");
    forge(overwritten(index));
  }

  const Outcome verified = attempt(passes, [&](Renderer& renderer, const Recipe&) { renderer.verify_jpeg(bytes); });
  if (!cropped.fault.empty()) return false;
  expect(verified.fault.empty(), "a file that renders does not verify");
  expect(cropped.pixels == render(passes, kPlain).pixels, "the fast paths changed the pixels");
  progressive_by_us += is_progressive_and_ours(bytes);
  return true;
}

}  // namespace

int main(int count, char** arguments) {
  generator.seed(std::atoi(arguments[1]));
  const int rounds = std::atoi(arguments[2]);
  std::vector<Buffer> files, indexes;
  for (int i = 3; i < count; ++i) {
    std::ifstream file(arguments[i], std::ios::binary);
    files.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    indexes.push_back(index_of(files.back()));
  }
  int accepted = 0;
  for (round_number = 0; round_number < rounds; ++round_number) {
    if (round_number % 4 == 0) fuzz_pixels();
    if (round_number % 4 == 1) fuzz_frame();
    if (round_number % 2 == 0) fuzz_painter();
    const size_t which = round_number % files.size();
    accepted += fuzz_jpeg(damaged(files[which]), indexes[between(0, 3) ? which : generator() % files.size()]);
  }
  std::cout << accepted << " " << decoded_by_device_code << " " << progressive_by_us << "\n";
}
