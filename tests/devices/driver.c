// Stands in for libcuda.so.1 and libnvidia-ml.so.1, so that NVIDIA's own Python bindings can be called without a GPU.
// Its GPUs are named by MODELS, one letter each, and their memory is the host's.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kInvalidValue = 1, kOutOfMemory = 2, kNoDevice = 100, kInvalidContext = 201, kNotFound = 500 };
static const size_t kMemory = (size_t)16 << 30;
static __thread int contexts;
static char *pinned;
static size_t pinned_size;

int cuInit(unsigned flags) { return *getenv("MODELS") ? 0 : kNoDevice; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = strlen(getenv("MODELS")), 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetName(char *name, int size, int device) {
  return snprintf(name, size, "Model %c", getenv("MODELS")[device]), 0;
}
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, 0, 16), uuid[15] = device + 1, 0; }
int cuDeviceTotalMem(size_t *size, int device) { return *size = kMemory, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &pinned, 0; }
int cuCtxPushCurrent(void *context) { return context == &pinned ? ++contexts, 0 : kInvalidContext; }
int cuCtxPopCurrent(void **context) { return --contexts, 0; }
int cuMemGetInfo(size_t *left, size_t *all) { return *left = 5, *all = kMemory, contexts == 1 ? 0 : kInvalidContext; }

int cuMemAllocHost(void **address, size_t size) {
  if (contexts != 1 || pinned) return kInvalidContext;
  if (size > kMemory) return kOutOfMemory;
  return *address = pinned = malloc(pinned_size = size), 0;
}
int cuMemFreeHost(void *address) { return address == pinned ? free(pinned), pinned = NULL, 0 : kInvalidValue; }
int cuMemcpyDtoH(void *to, void *from, size_t size) {
  if (contexts != 1) return kInvalidContext;
  return to == pinned && size <= pinned_size ? memcpy(to, from, size), 0 : kInvalidValue;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return *function ? 0 : kNotFound;
}

typedef struct { unsigned version; unsigned long long total, reserved, left, used; } Memory;
int nvmlInit_v2(void) { return 0; }
const char *nvmlErrorString(int status) { return "not found"; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
  return *device = &pinned, strcmp(uuid, "GPU-00000000-0000-0000-0000-000000000001") ? 6 : 0;
}
int nvmlDeviceGetMemoryInfo_v2(void *device, Memory *memory) { return memory->used = 1234, 0; }
