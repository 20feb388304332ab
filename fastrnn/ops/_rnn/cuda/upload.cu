// Copies numbers to the GPU inside a kernel's arguments. Unlike a copy from host memory, that never waits, and a CUDA
// graph keeps the values.
#include "hardware.cuh"

struct Arguments {
  int* out;
  int count, values[CAPACITY];
};

KERNEL(256) upload(const __grid_constant__ Arguments a) {
  for (int i = threadIdx.x; i < a.count; i += 256) a.out[i] = a.values[i];
}
