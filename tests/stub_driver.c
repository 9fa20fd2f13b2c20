// A driver and an NVRTC that compile and run nothing, and note each launch. See stub_driver.py.
#include <stdio.h>
#include <string.h>

#define SUCCEEDS(name) \
  int name() { return 0; }
#define GIVES(name, value) \
  int name(int* to) { return *to = (value), 0; }

SUCCEEDS(cuInit)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuDeviceGetName)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuMemAlloc_v2)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemsetD8_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuKernelGetFunction)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuTensorMapEncodeTiled)
int driver_version = 13000;
GIVES(cuDriverGetVersion, driver_version)
GIVES(cuDeviceGetCount, 1)
GIVES(cuDeviceGet, 0)
GIVES(cuCtxGetDevice, 0)

// An H100.
int cuDeviceGetAttribute(int* value, int id) {
  enum { sm_count = 16, major = 75, shared_bytes = 97 };
  *value = id == sm_count ? 132 : id == major ? 9 : id == shared_bytes ? 227 << 10 : 0;
  return 0;
}

/// The context of every stream, by its id, and what it has of the GPU. The current one is 1.
int context = 1, context_sms = 132, context_cluster = 8;
static long current = 1;

int cuCtxPushCurrent_v2(long handle) { return current = handle, 0; }
int cuCtxPopCurrent_v2() { return current = 1, 0; }
int cuCtxGetId(long handle, long* id) { return *id = handle, 0; }
int cuStreamGetGreenCtx(void* stream, long* green) { return *green = -context, 0; }
int cuCtxFromGreenCtx(long* handle, long green) { return *handle = -green, 0; }

int cuStreamGetCtx(void* stream, long* handle) {
  enum { not_supported = 801 };
  if (context != 1 && driver_version < 13000) return not_supported;
  return *handle = context, 0;
}

int cuCtxGetDevResource(long handle, int* resource) {
  return resource[24] = handle == context ? context_sms : 132, 0;
}

int cuOccupancyMaxPotentialClusterSize(int* size) {
  return *size = current == context ? context_cluster : 8, 0;
}

/// While it is 0, loading fails.
int loads = 1;

int cuLibraryLoadData() { return loads ? 0 : 200; }

SUCCEEDS(nvrtcCreateProgram)
SUCCEEDS(nvrtcDestroyProgram)
SUCCEEDS(nvrtcGetProgramLog)
SUCCEEDS(nvrtcGetCUBIN)
GIVES(nvrtcGetNumSupportedArchs, 1)
GIVES(nvrtcGetSupportedArchs, 90)

int nvrtcGetProgramLogSize(void* program, size_t* size) { return *size = 1, 0; }
int nvrtcGetCUBINSize(void* program, size_t* size) { return *size = 1, 0; }

int nvrtc_major = 13;

int nvrtcVersion(int* major, int* minor) { return *major = nvrtc_major, *minor = 0, 0; }

/// After this many, compiling fails.
int compiles_left = 1 << 30;

int nvrtcCompileProgram() { return compiles_left-- > 0 ? 0 : 6; }

// A kernel's handle is its name.
int cuLibraryGetKernel(char** kernel, void* library, const char* name) {
  *kernel = strdup(name);
  return 0;
}

struct Attribute {
  int id, padding, value[16];
};

struct Launch {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  struct Attribute* attributes;
  unsigned count;
};

/// A line for each: the kernel, whether it is dependent, its blocks and its cluster's.
char launches[1 << 16];

int cuLaunchKernelEx(const struct Launch* launch, const char* kernel) {
  enum { cluster = 4, dependent = 6 };
  int values[8] = {0};
  for (unsigned i = 0; i < launch->count; ++i)
    values[launch->attributes[i].id] = launch->attributes[i].value[0];
  if (values[cluster] > context_cluster) return 912;  // An invalid cluster size.
  const size_t used = strlen(launches);
  snprintf(launches + used, sizeof launches - used, "%s %d %u %d\n", kernel, values[dependent],
           launch->grid[0] * launch->grid[1] * launch->grid[2], values[cluster]);
  return 0;
}

// DLPack's exchange API, for tensors on the CPU that are to pass for the GPU's.
struct Tensor {
  void* data;
  int device_type, device_index;
};

static struct ExchangeApi {
  void* before[5];
  int (*view)(void* object, struct Tensor* tensor);
  int (*current_stream)(int device_type, int device_index, void** stream);
} real, disguised;

static int view(void* object, struct Tensor* tensor) {
  const int status = real.view(object, tensor);
  tensor->device_type = 2;
  tensor->device_index = 0;
  return status;
}

static int current_stream(int device_type, int device_index, void** stream) {
  *stream = NULL;
  return 0;
}

struct ExchangeApi* disguise(const struct ExchangeApi* api) {
  real = disguised = *api;
  disguised.view = view;
  disguised.current_stream = current_stream;
  return &disguised;
}
