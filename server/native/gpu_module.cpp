// The Python face of the plans for the GPU, described in kernels/_native.pyi.
#include "gpu_module.h"

#include "arguments.h"
#include "gpu_plan.h"

using namespace nb::literals;

namespace feedline {
namespace {

using gpu::Plan;

Entropy& this_threads_entropy() {
  thread_local const auto entropy = std::make_unique<Entropy>();
  return *entropy;
}

std::vector<bool> add_jpegs(Plan& plan, const std::vector<nb::bytes>& files, const std::vector<int>& orientations,
                            const std::vector<int>& reductions,
                            const std::vector<std::optional<nb::bytes>>& seek_indexes, const Passes& passes,
                            const Outputs& out) {
  const std::vector<Recipe> recipes = recipes_of(passes, out);
  const std::vector<JpegSource> sources = sources_of(files, orientations, reductions, seek_indexes, recipes);

  const WithoutGil unlocked;
  std::vector<bool> taken;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Plan::Outcome outcome = plan.add(sources[i], recipes[i], this_threads_entropy());
    if (outcome == Plan::Outcome::kFull) break;
    taken.push_back(outcome == Plan::Outcome::kTaken);
  }
  return taken;
}

std::tuple<uintptr_t, uintptr_t, size_t> as_tuple(gpu::Copy copy) { return {copy.host, copy.device, copy.size}; }

nb::list downloads(const Plan& plan) {
  nb::list copies;
  for (const gpu::Copy& copy : plan.downloads()) copies.append(as_tuple(copy));
  return copies;
}

nb::list launches(const Plan& plan) {
  nb::list launches;
  for (const gpu::Launch& launch : plan.launches()) {
    launches.append(std::tuple(launch.entry, launch.step, launch.threads));
  }
  return launches;
}

std::vector<int> declined(const Plan& plan) {
  std::vector<int> photos;
  for (int photo = 0; photo < plan.photos(); ++photo) {
    if (plan.declined(photo)) photos.push_back(photo);
  }
  return photos;
}

}  // namespace

void add_gpu(nb::module_ module) {
  const auto construct = [](Plan* plan, Array<uint8_t, -1> staging, uintptr_t device, size_t device_size) {
    new (plan) Plan({staging.data(), staging.size(), device, device_size});
  };
  nb::class_<Plan>(module, "GpuPlan")
      .def("__init__", construct, "staging"_a.noconvert(), "device"_a, "device_size"_a, nb::keep_alive<1, 2>())
      .def("add_jpegs", add_jpegs, "files"_a, "orientations"_a, "reductions"_a, "seek_indexes"_a,
           "passes"_a.noconvert(), "out"_a.noconvert())
      .def_prop_ro("photos", &Plan::photos)
      .def_prop_ro("upload", [](const Plan& plan) { return as_tuple(plan.upload()); })
      .def_prop_ro("launches", launches)
      .def_prop_ro("downloads", downloads)
      .def_prop_ro("declined", declined)
      .def("run_as_loops", &Plan::run_as_loops, nb::call_guard<WithoutGil>());
}

}  // namespace feedline
