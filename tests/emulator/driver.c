// The part of the CUDA driver that Triton calls. Launches go to `on_launch`.

#include <stdlib.h>

enum { SUCCESS, MAX_THREADS = 0, MAX_THREADS_PER_BLOCK = 1024, MAX_SHARED_BYTES = 227 * 1024 };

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

// Triton links to these, and must have no cause to call them.
#define UNUSED(name) void name(void) { abort(); }
UNUSED(cuCtxGetDevice)
UNUSED(cuCtxGetLimit)
UNUSED(cuCtxSetCurrent)
UNUSED(cuCtxSetLimit)
UNUSED(cuDevicePrimaryCtxRetain)
UNUSED(cuDriverGetVersion)
UNUSED(cuPointerGetAttribute)
UNUSED(cuStreamIsCapturing)
