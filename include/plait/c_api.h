// plait for C99, and for any language that can call C. docs/c_api.md has an example.
//
// An operation `plait_OP` takes a struct with the Python function's arguments. Fill one with
// PLAIT_INIT, which sets the defaults, then set what the call needs. A null pointer is an absent
// argument, or a text's default. No pointer in the struct is kept after the call.
//
// Later releases only add members at a struct's end, so a program keeps working unchanged.
#pragma once

// NOLINTBEGIN(modernize-*): this is C.
#include <stddef.h>
#include <stdint.h>

/// Of this header. It grows by one with each release that adds to it.
#define PLAIT_C_API_VERSION 1

#define PLAIT_INIT(op, args) plait_##op##_init(&(args), sizeof(args))

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/// DLPack's DLTensor. If dlpack.h was not included first, it is a struct with the same members.
#ifdef DLPACK_DLPACK_H_
typedef DLTensor plait_tensor;
#else
typedef struct plait_tensor {
  void* data;
  struct {
    int32_t device_type;
    int32_t device_id;
  } device;
  int32_t ndim;
  struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
  } dtype;
  int64_t* shape;
  int64_t* strides;  ///< In elements. Null for a dense tensor.
  uint64_t byte_offset;
} plait_tensor;
#endif

/// DLPack's numbers for `device_type` and for `code`.
enum { PLAIT_CPU = 1, PLAIT_CUDA = 2 };
enum {
  PLAIT_INT = 0,
  PLAIT_UINT = 1,
  PLAIT_FLOAT = 2,
  PLAIT_BFLOAT = 4,
  PLAIT_BOOL = 6,
  PLAIT_FLOAT8_E4M3FN = 10
};

/// 0 is false. It has 8 bytes so that no struct has padding, which a later member could not use.
typedef int64_t plait_flag;

typedef struct plait_tensors {
  const plait_tensor* items;
  int64_t count;
} plait_tensors;

/// The tensor if there is one, or else the number.
typedef struct plait_scale {
  const plait_tensor* tensor;
  double number;
} plait_scale;

typedef struct plait_interval {
  double low, high;
} plait_interval;

/// What `plait_make_NAME` makes. Any thread may use one. A pool keeps its layers alive, and a
/// caller's weights and memory must outlive both.
typedef struct plait_layer plait_layer;
typedef struct plait_pool plait_pool;

typedef struct plait_layers {
  plait_layer* const* items;
  int64_t count;
} plait_layers;

/// After the first two errors, no buffer has been touched.
typedef enum plait_status {
  PLAIT_OK = 0,
  PLAIT_VALUE_ERROR = 1,   ///< A wrong shape, stride, device or value.
  PLAIT_TYPE_ERROR = 2,    ///< A wrong element type.
  PLAIT_RUNTIME_ERROR = 3  ///< The machine lacks something, or the driver or compiler failed.
} plait_status;

/// The message of this thread's last error. It lasts until its next one.
const char* plait_last_error(void);

/// The library's release, such as "0.1.0", and its PLAIT_C_API_VERSION.
const char* plait_version(void);
int plait_c_api_version(void);

/// What `plait_OP_explain` fills in. Set `struct_size` first. The texts last until this thread's
/// next such call.
///
/// That function checks and plans a call without reading a tensor. `plait_OP_precompile` fills the
/// disk cache with every kernel that such calls can need, and gives their number unless `kernels`
/// is null. For both, `target` is "cpu", an architecture such as "sm_90", or null for the tensors'
/// device.
typedef struct plait_plan {
  uint64_t struct_size;
  const char* algorithm;
  const char* kernel;
  const char* notes;  ///< A line for each thing that keeps the call off the fastest path.
  const char* text;   ///< The whole plan, to print.
  int64_t workspace_bytes;
} plait_plan;

/// Makes every later call in the process give a sequence the same bits in any batch.
plait_status plait_set_batch_invariant(plait_flag on);
plait_status plait_is_batch_invariant(plait_flag* on);

/// The three sizes of one slot's log. `recurrence` is "mamba2", "delta_rule" or "kda".
plait_status plait_log_shape(const char* recurrence, int64_t heads, int64_t head_dim,
                             int64_t dstate, int64_t groups, int64_t element_bytes, int64_t length,
                             int64_t* shape);

/// Both take null too.
void plait_free_layer(plait_layer* layer);
void plait_free_pool(plait_pool* pool);

/// Over all its layers.
plait_status plait_slot_bytes(const plait_pool* pool, int64_t* bytes);

/// One layer's tensor in "states", "conv_states", "logs" or "state_scales". Its shape and strides
/// go into `axes`, which has room for 8. If the format lacks it, `ndim` is 0.
plait_status plait_pool_tensor(const plait_pool* pool, const char* list, int64_t layer,
                               plait_tensor* tensor, int64_t* axes);

/// Fills the disk cache with every kernel that the layer can need with that pool, or with none.
plait_status plait_layer_precompile(const plait_layer* layer, const plait_pool* pool,
                                    const char* target, int64_t* kernels);

// `stream` is a cudaStream_t or CUstream, or null for the default one. CPU calls ignore it.
#include "plait/c_operations.h"

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)
