// Stands in for libcuda.so.1 and libnvidia-ml.so.1, so that NVIDIA's own Python bindings can be called without a GPU.
// Its GPUs are named by MODELS, one letter each. Their memory is the host's, and they run the device code as loops.
// As on a real one, nothing that is queued has happened before it is waited for. Model X gets the colours wrong.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "device/stages.h"

namespace {

using namespace feedline::gpu;
using Entry = void (*)(const Photo*, int, int, int);

enum { kInvalidValue = 1, kOutOfMemory = 2, kNoDevice = 100, kInvalidImage = 200, kInvalidContext = 201 };
enum { kNotFound = 500, kMajorCapability = 75, kHost = -1 };
constexpr size_t kMemory = size_t{16} << 30;

struct Context {
  int device;
} contexts[8];
struct Stream {
  int device;
  std::vector<std::function<void()>> queue;
};
struct Block {
  int device;
  size_t size;
};

thread_local std::vector<int> current;
std::mutex mutex;
std::map<const char*, Block> blocks;
std::map<int, long> launches;

bool is_current(int device) { return !current.empty() && current.back() == device; }

bool holds(int device, const char* start, size_t size) {
  const std::lock_guard lock(mutex);
  auto block = blocks.upper_bound(start);
  if (block-- == blocks.begin()) return false;
  return block->second.device == device && start + size <= block->first + block->second.size;
}

int allocate(char** address, Block block) {
  if (current.empty()) return kInvalidContext;
  if (getenv("FULL")) return kOutOfMemory;
  const std::lock_guard lock(mutex);
  blocks[*address = static_cast<char*>(aligned_alloc(256, block.size))] = block;
  return 0;
}

int release(char* address) {
  const std::lock_guard lock(mutex);
  return blocks.erase(address) ? free(address), 0 : kInvalidValue;
}

int queue(Stream* stream, std::function<void()> work) {
  return is_current(stream->device) ? stream->queue.push_back(work), 0 : kInvalidContext;
}

}  // namespace

extern "C" {

// For the tests.
size_t bytes_on(int device) {
  size_t total = 0;
  for (const auto& [address, block] : blocks) total += block.device == device ? block.size : 0;
  return total;
}
long launches_on(int device) { return launches[device]; }
bool is_pinned(const char* start, size_t size) { return holds(kHost, start, size); }

int cuInit(unsigned) { return *getenv("MODELS") ? 0 : kNoDevice; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetCount(int* count) { return *count = strlen(getenv("MODELS")), 0; }
int cuDeviceGet(int* device, int number) { return *device = number, 0; }
int cuDeviceGetName(char* name, int size, int device) {
  return snprintf(name, size, "Model %c", getenv("MODELS")[device]), 0;
}
int cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, 0, 16), uuid[15] = device + 1, 0; }
int cuDeviceTotalMem(size_t* size, int) { return *size = kMemory, 0; }
// Model O is older than any NVRTC knows, and model N newer.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const char model = getenv("MODELS")[device];
  return *value = attribute != kMajorCapability ? 0 : model == 'O' ? 3 : model == 'N' ? 99 : 9, 0;
}
int cuDevicePrimaryCtxRetain(Context** context, int device) { return *(*context = &contexts[device]) = {device}, 0; }
int cuCtxPushCurrent(Context* context) { return current.push_back(context->device), 0; }
int cuCtxPopCurrent(Context**) { return current.pop_back(), 0; }

int cuMemAlloc(char** address, size_t size) { return allocate(address, {current.back(), size}); }
int cuMemHostAlloc(char** address, size_t size, unsigned) { return allocate(address, {kHost, size}); }
int cuMemFree(char* address) { return release(address); }
int cuMemFreeHost(char* address) { return release(address); }

int cuModuleLoadData(Context** module, const char* image) {
  const bool takes_ptx = getenv("MODELS")[current.back()] == 'N';
  *module = &contexts[current.back()];
  const bool valid = takes_ptx ? strstr(image, ".entry runDecode") != nullptr : memcmp(image, "\177ELF", 4) == 0;
  return valid ? 0 : kInvalidImage;
}
int cuModuleGetFunction(std::pair<int, Entry>** function, Context* module, const char* name) {
  const std::map<std::string, Entry> entries{
      {"runDecode", runDecode}, {"runConvert", runConvert}, {"runWeigh", runWeigh}, {"runResample", runResample}};
  return *function = new std::pair(module->device, entries.at(name)), 0;
}

int cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream{current.back(), {}}, 0; }
int cuStreamDestroy(Stream* stream) { return delete stream, 0; }
int cuEventCreate(Stream*** event, unsigned) { return *event = new Stream*, 0; }
int cuEventDestroy(Stream** event) { return delete event, 0; }
int cuEventRecord(Stream** event, Stream* stream) { return *event = stream, 0; }
int cuEventSynchronize(Stream** event) {
  for (const auto& work : std::exchange((*event)->queue, {})) work();
  return 0;
}

int cuMemcpyHtoDAsync(char* to, const char* from, size_t size, Stream* stream) {
  if (!holds(stream->device, to, size) || !holds(kHost, from, size)) return kInvalidValue;
  return queue(stream, [=] { memcpy(to, from, size); });
}
int cuMemcpyDtoHAsync(char* to, const char* from, size_t size, Stream* stream) {
  return holds(stream->device, from, size) ? queue(stream, [=] { memcpy(to, from, size); }) : kInvalidValue;
}
int cuLaunchKernel(std::pair<int, Entry>* function, int blocks, int photos, int, int threads, int, int, int,
                   Stream* stream, void** arguments, void**) {
  const auto [device, entry] = *function;
  if (device != stream->device || blocks * photos == 0) return kInvalidValue;
  if (entry == runConvert && getenv("MODELS")[device] == 'X') return 0;
  const std::lock_guard lock(mutex);
  ++launches[device];
  return queue(stream, std::bind(entry, *static_cast<Photo**>(arguments[0]), *static_cast<int*>(arguments[1]), photos,
                                 blocks * threads));
}

int cuGetExportTable(void**, const void*) { return kNotFound; }  // NVRTC asks for the driver's cache.
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return *function ? 0 : kNotFound;
}

struct Memory {
  unsigned version;
  unsigned long long total, reserved, left, used;
};
int nvmlInit_v2() { return 0; }
const char* nvmlErrorString(int) { return "not found"; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  return *device = contexts, strcmp(uuid, "GPU-00000000-0000-0000-0000-000000000001") ? 6 : 0;
}
int nvmlDeviceGetMemoryInfo_v2(void*, Memory* memory) { return memory->used = 1234, 0; }
}
