// What the ordinary CUDA programs in this folder share. They know nothing of Spillway, and print
// only what must be the same in every run.
#pragma once

#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <vector>

/// For any of CUDA's kinds of status, where 0 is success.
#define CHECK(call) check(static_cast<int>(call), #call)

inline void check(int status, const char* call) {
  if (status == 0) return;
  std::fprintf(stderr, "%s gave %d\n", call, status);
  std::exit(1);
}

template <class T>
T* allocate(size_t count) {
  T* pointer = nullptr;
  CHECK(cudaMalloc(&pointer, count * sizeof(T)));
  return pointer;
}

template <class T>
T* upload(const std::vector<T>& values) {
  T* pointer = allocate<T>(values.size());
  CHECK(cudaMemcpy(pointer, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return pointer;
}

template <class T>
std::vector<T> download(const T* pointer, size_t count) {
  std::vector<T> values(count);
  CHECK(cudaMemcpy(values.data(), pointer, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

inline void print_checksum(const char* label, const std::vector<unsigned>& values) {
  unsigned long long sum = 0;
  for (const unsigned value : values) sum = sum * 1000003 + value;
  std::printf("%s %zu %llx\n", label, values.size(), sum);
}

/// Mixes `seed` into every element.
static __global__ void stir(unsigned* values, size_t count, unsigned seed) {
  const size_t threads = size_t{gridDim.x} * blockDim.x;
  for (size_t at = size_t{blockIdx.x} * blockDim.x + threadIdx.x; at < count; at += threads) {
    values[at] = (values[at] + static_cast<unsigned>(at)) * 2654435761U + seed;
  }
}

inline void launch_stir(unsigned* values, size_t count, unsigned seed,
                        cudaStream_t stream = nullptr) {
  std::array<void*, 3> arguments{&values, &count, &seed};
  CHECK(cudaLaunchKernel(stir, dim3(256), dim3(256), arguments.data(), 0, stream));
}

/// New memory with a content that follows from `seed`.
inline unsigned* make_block(size_t count, unsigned seed, cudaStream_t stream = nullptr) {
  auto* values = allocate<unsigned>(count);
  CHECK(cudaMemsetAsync(values, 0, count * sizeof *values, stream));
  launch_stir(values, count, seed, stream);
  return values;
}
