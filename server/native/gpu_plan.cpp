#include "gpu_plan.h"

#include <algorithm>
#include <cstring>

#include "device/stages.h"
#include "jpeg.h"

namespace feedline::gpu {
namespace {

constexpr size_t kAlignment = 16;

// One thread sums all the taps of a pixel. It takes shrinking by a factor of some hundreds to get here.
constexpr int64_t kMostTaps = 1024;

// A few times what the largest GPUs run at once, for a slice of photos. More would mostly start only to end at once.
constexpr int kMostThreadsForPhoto = 8192;

// A reader looks this far beyond the last bit that it needs.
constexpr size_t kWordsAhead = 2;
static_assert((kWordsAhead + 1) * sizeof(uint32_t) <= Stream::kPadding);

struct NoRoom {};

size_t aligned(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

Colours colours_of(const jpeg_decompress_struct& info) {
  if (info.jpeg_color_space == JCS_GRAYSCALE) return Colours::kGrey;
  return info.jpeg_color_space == JCS_RGB ? Colours::kRgb : Colours::kYCbCr;  // libjpeg turns no other into RGB.
}

}  // namespace

Plan::Plan(Workspace workspace) : workspace_(workspace), used_{aligned(kDeclinedAt + kMostPhotos), 0, 0} {
  const auto [staging, staging_size, device, device_size] = workspace;
  if ((reinterpret_cast<uintptr_t>(staging) | staging_size | device | device_size) % kAlignment != 0 ||
      staging_size < used_.uploads || device_size < staging_size || device_size > INT32_MAX) {
    throw std::invalid_argument("a workspace must be aligned, and neither too small nor too large");
  }
}

Plan::Outcome Plan::add(const JpegSource& source, const Recipe& recipe, Entropy& entropy) {
  if (photos() == kMostPhotos) return Outcome::kFull;
  const Used before = used_;
  Outcome outcome = Outcome::kForTheCpu;
  try {
    if (describe(source, recipe, entropy)) outcome = Outcome::kTaken;
  } catch (const BadSample&) {  // The CPU comes to the same verdict, and reports it.
  } catch (const NoRoom&) {
    if (photos() > 0) outcome = Outcome::kFull;
  }
  if (outcome != Outcome::kTaken) used_ = before;
  entropy.trim();
  return outcome;
}

bool Plan::describe(const JpegSource& source, const Recipe& recipe, Entropy& entropy) {
  Jpeg jpeg(source.file, source.reduction, &entropy);
  const auto [passes, region] = recipe.plan(source, jpeg.height(), jpeg.width());
  const auto too_wide = [](const Pass& pass) {
    return std::max(pass.rows.widest(), pass.columns.widest()) > kMostTaps;
  };
  const std::optional<Scan> scan = jpeg.own_scan();
  if (!scan || std::any_of(passes.begin(), passes.end(), too_wide)) return false;

  const jpeg_decompress_struct& info = jpeg.info();
  const Footprint footprint(info, region);
  Photo photo{};
  photo.window = footprint.window;
  photo.region = footprint.region;
  photo.colours = colours_of(info);

  Plane planes[kMaxComponents];
  for (int i = 0; i < info.comps_in_scan; ++i) {
    const jpeg_component_info& component = *info.cur_comp_info[i];
    const Codebook codes[] = {entropy.codes.dc[component.dc_tbl_no].book(),
                              entropy.codes.ac[component.ac_tbl_no].book()};
    const PlaneShape& shape = footprint.planes[i];
    planes[i] = {shape, component.component_index, {}, staged(codes, 2),
                 scratch<uint8_t>(int64_t{shape.rows} * shape.columns)};
    std::copy_n(component.quant_table->quantval, 64, planes[i].quantizers);
  }
  photo.planes = staged(planes, info.comps_in_scan);
  photo.pixels = scratch<uint8_t>(int64_t{region.rows.size} * region.columns.size * kChannels);
  std::vector<Resize> resizes = lay_out_resizes(passes, source.orientation, photo, recipe.out());
  photo.resizes = staged(resizes.data(), resizes.size());

  // Last, since this takes longest and the photo may have turned out not to fit.
  entropy.find_short_runs(source.file, source.seek_index, *scan, footprint.window);
  const Stream& stream = entropy.stream();
  photo.stream = staged(reinterpret_cast<const uint32_t*>(stream.data()), stream.bits() / 32 + 1 + kWordsAhead);
  photo.runs = staged(entropy.runs().data(), entropy.runs().size());

  photo.declined = at<uint8_t>(kDeclinedAt + photos(), 1).data;
  workspace_.staging[kDeclinedAt + photos()] = 0;
  std::memcpy(workspace_.staging + photos() * sizeof photo, &photo, sizeof photo);
  const Array<uint8_t> out = resizes.back().out;
  outputs_.push_back({reinterpret_cast<uintptr_t>(recipe.out().data), reinterpret_cast<uintptr_t>(out.data),
                      static_cast<size_t>(out.size)});
  count_threads(photo, resizes);
  return true;
}

// Across and then down, as on the CPU. The first one reads the stored picture as if it stood upright.
std::vector<Resize> Plan::lay_out_resizes(const std::vector<Pass>& passes, const Orientation& orientation,
                                          const Photo& photo, Canvas out) {
  const auto [rows, columns] = photo.region;
  const Orientation::Turned upright = orientation.turn(rows.size, columns.size, ptrdiff_t{columns.size} * kChannels);
  Strides strides{static_cast<int>(upright.corner), static_cast<int>(upright.down), static_cast<int>(upright.right)};
  Array<uint8_t> in = photo.pixels;
  int height = upright.height, width = upright.width;

  std::vector<Resize> resizes;
  for (const Pass& pass : passes) {
    for (const bool down : {false, true}) {
      const Sampler& sampler = down ? pass.rows : pass.columns;
      const int outputs = (down ? height : width) = sampler.outputs(), widest = static_cast<int>(sampler.widest());
      const bool last = down && &pass == &passes.back();
      const Array<uint8_t> made = last ? output(out) : scratch<uint8_t>(int64_t{height} * width * kChannels);
      resizes.push_back({sampler, down, sampler.input().start, in, strides, made, width, scratch<Span>(outputs),
                         scratch<int16_t>(int64_t{outputs} * widest), widest});
      in = made;
      strides = {0, width * kChannels, kChannels};
    }
  }
  return resizes;
}

void Plan::count_threads(Photo photo, std::vector<Resize>& resizes) {
  photo.resizes.data = resizes.data();  // The stages count their items here, on the host.
  size_t next = 0;
  const auto need = [&](Launch launch) {
    if (next == launches_.size()) launches_.push_back(launch);
    int& threads = launches_[next++].threads;
    threads = std::min(std::max(threads, launch.threads), kMostThreadsForPhoto);
  };
  need({"runDecode", 0, Decode::items(photo, 0), runDecode});
  need({"runConvert", 0, Convert::items(photo, 0), runConvert});
  need({"runWeigh", 0, Weigh::items(photo, 0), runWeigh});
  for (int step = 0; step < photo.resizes.size; ++step) {
    need({"runResample", step, Resample::items(photo, step), runResample});
  }
}

template <class Item>
Array<Item> Plan::staged(const Item* items, size_t count) {
  const size_t offset = std::exchange(used_.uploads, used_.uploads + aligned(count * sizeof(Item)));
  check_room();
  std::memcpy(static_cast<void*>(workspace_.staging + offset), static_cast<const void*>(items), count * sizeof(Item));
  return at<Item>(offset, count);
}

template <class Item>
Array<Item> Plan::scratch(int64_t count) {
  used_.scratch += aligned(count * sizeof(Item));
  check_room();
  return at<Item>(workspace_.device_size - used_.scratch, count);
}

Array<uint8_t> Plan::output(Canvas out) {
  const size_t size = out.height * out.row_bytes(), offset = std::exchange(used_.outputs, used_.outputs + size);
  check_room();
  return at<uint8_t>(workspace_.staging_size + offset, size);
}

template <class Item>
Array<Item> Plan::at(size_t offset, size_t count) const {
  return {reinterpret_cast<Item*>(workspace_.device + offset), static_cast<int>(count)};
}

void Plan::check_room() const {
  if (used_.uploads > workspace_.staging_size ||
      used_.outputs + used_.scratch > workspace_.device_size - workspace_.staging_size) {
    throw NoRoom{};
  }
}

Copy Plan::upload() const {
  return {reinterpret_cast<uintptr_t>(workspace_.staging), workspace_.device, used_.uploads};
}

std::vector<Copy> Plan::downloads() const {
  std::vector<Copy> copies{{upload().host + kDeclinedAt, workspace_.device + kDeclinedAt, outputs_.size()}};
  for (const Copy& output : outputs_) {
    if (Copy& last = copies.back(); last.host + last.size == output.host && last.device + last.size == output.device) {
      last.size += output.size;
    } else {
      copies.push_back(output);
    }
  }
  return copies;
}

void Plan::run_as_loops() const {
  const auto pointer = [](uintptr_t address) { return reinterpret_cast<void*>(address); };
  std::memcpy(pointer(upload().device), pointer(upload().host), upload().size);
  for (const Launch& launch : launches_) {
    launch.as_loop(at<Photo>(0, photos()).data, launch.step, photos(), launch.threads);
  }
  for (const Copy& copy : downloads()) std::memcpy(pointer(copy.host), pointer(copy.device), copy.size);
}

}  // namespace feedline::gpu
