// Three decode steps of a Mamba-2 layer, from C: the convolution, the recurrence, the gate and the
// norm in one call. Its tensors are on the CPU, or if ON_GPU is defined on a GPU.
//
//   cc fused_layer.c $(pkg-config --cflags --libs plait_c) -lm
#include <math.h>
#include <plait/c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef ON_GPU
#include <cuda_runtime_api.h>

enum { DEVICE = PLAIT_CUDA };
static void* allocate(size_t bytes) {
  void* data = NULL;
  return cudaMalloc(&data, bytes) == cudaSuccess ? data : NULL;
}
static void copy(void* to, const void* from, size_t bytes) {
  if (cudaMemcpy(to, from, bytes, cudaMemcpyDefault) != cudaSuccess) abort();
}
#else
enum { DEVICE = PLAIT_CPU };
static void* allocate(size_t bytes) { return malloc(bytes); }
static void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
#endif

enum { HEADS = 2, HEAD_DIM = 8, DSTATE = 16, TAPS = 4 };
enum { WIDTH = HEADS * HEAD_DIM, CHANNELS = WIDTH + 2 * DSTATE };

// A dense float32 tensor, all of one value. It keeps the pointer to its shape.
static plait_tensor filled(float value, int rank, int64_t* shape) {
  size_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= (size_t)shape[axis];
  plait_tensor tensor = {.data = allocate(count * sizeof value),
                         .device = {DEVICE, 0},
                         .ndim = rank,
                         .dtype = {PLAIT_FLOAT, 32, 1}};
  tensor.shape = shape;
  if (tensor.data == NULL) abort();
  for (size_t i = 0; i < count; ++i) copy((float*)tensor.data + i, &value, sizeof value);
  return tensor;
}

static void check(plait_status status) {
  if (status == PLAIT_OK) return;
  fprintf(stderr, "%s\n", plait_last_error());
  exit(1);
}

int main(void) {
  const plait_tensor state = filled(0, 4, (int64_t[]){1, HEADS, HEAD_DIM, DSTATE});
  const plait_tensor conv_state = filled(0, 3, (int64_t[]){1, CHANNELS, TAPS - 1});
  const plait_tensor projection = filled(1, 2, (int64_t[]){1, WIDTH + CHANNELS + HEADS});
  const plait_tensor conv_weight = filled(0.25F, 2, (int64_t[]){CHANNELS, TAPS});
  const plait_tensor A = filled(logf(0.5F), 1, (int64_t[]){HEADS});
  const plait_tensor norm_weight = filled(1, 1, (int64_t[]){WIDTH});
  const plait_tensor out = filled(0, 2, (int64_t[]){1, WIDTH});

  plait_mamba2_layer_step_args args;
  check(PLAIT_INIT(mamba2_layer_step, args));
  args.state = &state;
  args.conv_state = &conv_state;
  args.projection = &projection;
  args.conv_weight = &conv_weight;
  args.A = &A;
  args.norm_weight = &norm_weight;
  args.norm_eps = 1;
  args.out = &out;

  for (int step = 0; step < 3; ++step) {
    check(plait_mamba2_layer_step(&args, NULL));
    float y = 0;
    copy(&y, out.data, sizeof y);
    printf("y = %.3f\n", y);
  }

  plait_plan plan = {.struct_size = sizeof plan};
  check(plait_mamba2_layer_step_explain(&args, NULL, &plan));
  printf("plait %s: %s\n", plait_version(), plan.text);
  return 0;
}
