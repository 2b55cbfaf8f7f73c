// The part of the CUDA runtime that a kernel's launch code calls. Launches go to `on_launch`.

#include <string.h>

enum { SUCCESS, MAX_SHARED_BYTES = 227 * 1024 };

void (*on_launch)(const void *config, const char *kernel, void **parameters);

int _cudaLaunchKernelEx(const void *config, const char *kernel, void **parameters) {
  on_launch(config, kernel, parameters);
  return SUCCESS;
}

// A kernel's handle is its name.
int _cudaLibraryGetKernel(char **kernel, void *library, const char *name) {
  *kernel = strdup(name);
  return SUCCESS;
}

int cuda_dialect_init_library_once(void **library, int (*init)(void **), int (*load)(void **, int)) {
  if (*library) return SUCCESS;
  *library = library;
  return load(library, 0);
}

// The launch code asks only for the device's shared memory and the kernel's static share of it.
int _cudaDeviceGetAttribute(int *value) { return *value = MAX_SHARED_BYTES, SUCCESS; }
int _cuKernelGetAttribute(int *value) { return *value = 0, SUCCESS; }
int _cudaGetDevice(int *device) { return *device = 0, SUCCESS; }

int _cudaSetDevice(void) { return SUCCESS; }
int _cudaLibraryLoadData(void) { return SUCCESS; }
int _cudaFuncSetAttribute(void) { return SUCCESS; }
int _cudaKernelSetAttributeForDevice(void) { return SUCCESS; }
void cuda_dialect_unload_library_once(void) {}
void CuteDSLRT_TVMFFISetRaisedCudaError(void) {}
