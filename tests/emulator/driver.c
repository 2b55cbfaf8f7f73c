// The part of the CUDA driver that Triton calls. Launches go to `on_launch`.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, INVALID_VALUE, MAX_THREADS = 0, MAX_THREADS_PER_BLOCK = 1024, MAX_SHARED_BYTES = 227 * 1024 };

int (*on_launch)(const void *config, void *kernel, void **parameters);

int cuLaunchKernelEx(const void *config, void *kernel, void **parameters) {
  return on_launch(config, kernel, parameters);
}

// A handle only has to differ from the others.
int cuModuleLoadData(void **module) { return *module = malloc(1), SUCCESS; }
int cuModuleGetFunction(void **kernel) { return *kernel = malloc(1), SUCCESS; }
int cuCtxGetCurrent(void **context) { return *context = &on_launch, SUCCESS; }
int cuDeviceGet(int *device) { return *device = 0, SUCCESS; }

// Of a device's attributes, only its shared memory is used.
int cuDeviceGetAttribute(int *value) { return *value = MAX_SHARED_BYTES, SUCCESS; }
int cuFuncGetAttribute(int *value, int attribute) {
  return *value = attribute == MAX_THREADS ? MAX_THREADS_PER_BLOCK : 0, SUCCESS;
}
int cuGetErrorString(int error, const char **text) { return *text = "the kernel failed", SUCCESS; }

int cuFuncSetAttribute(void) { return SUCCESS; }
int cuFuncSetCacheConfig(void) { return SUCCESS; }
int cuModuleUnload(void) { return SUCCESS; }

int cuDriverGetVersion(int *version) { return *version = 13020, SUCCESS; }

// In the layout that `tensor_map.py` reads, within the limits that CUDA's manual gives.
int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, uint64_t address,
                           const uint64_t *sizes, const uint64_t *strides, const unsigned *box,
                           const unsigned *element_strides, int interleave, int swizzle) {
  enum { CUDA_BFLOAT16 = 9, BFLOAT16 = 10 };  // types before float64 keep their numbers
  uint32_t words[32] = {address, address >> 32};
  if (address % 16 || rank > 5 || interleave || type > CUDA_BFLOAT16) return INVALID_VALUE;
  words[2] = (rank - 1) << 4 | (type == CUDA_BFLOAT16 ? BFLOAT16 : type) << 7 | swizzle << 13;
  for (unsigned i = 0; i < rank; i++) {
    if (!sizes[i] || !box[i] || box[i] > 256 || element_strides[i] != 1) return INVALID_VALUE;
    words[8 + i] = sizes[i] - 1;
    ((uint8_t *)words)[55 + i] = box[i] - 1;
  }
  for (unsigned i = 0; i + 1 < rank; i++) {
    if (strides[i] % 16 || strides[i] >> 40) return INVALID_VALUE;
    words[3 + i] = strides[i] / 16;
    words[7] |= strides[i] / 16 >> 32 << 4 * i;
  }
  return memcpy(map, words, sizeof words), SUCCESS;
}

// Triton links to these, and must have no cause to call them.
#define UNUSED(name) void name(void) { abort(); }
UNUSED(cuCtxGetDevice)
UNUSED(cuCtxGetLimit)
UNUSED(cuCtxSetCurrent)
UNUSED(cuCtxSetLimit)
UNUSED(cuDevicePrimaryCtxRetain)
UNUSED(cuPointerGetAttribute)
UNUSED(cuStreamIsCapturing)
