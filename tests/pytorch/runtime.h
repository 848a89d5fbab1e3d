// What the stand-in runtime's calls are made with. Like NVIDIA's runtime, it reaches the driver
// through `dlopen`, one `dlsym` and `cuGetProcAddress`.
#pragma once

#include <cuda.h>
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

namespace stand_in {

/// One that the driver lacks fails when it is called.
void* entry_point(const char* name, int version = CUDA_VERSION);

/// Keeps an error for `cudaGetLastError`. The two APIs number those that occur here alike.
cudaError_t finish(CUresult result);

CUresult start_driver();
CUresult use_device(int device);

/// Makes the first device current if none is.
CUresult bind_context();

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

/// For a pointer to a type that the two APIs lay out alike.
template <class To, class From>
To* as(From* pointer) {
  return reinterpret_cast<To*>(pointer);
}

}  // namespace stand_in

// Each quotes the name before cuda.h can add `_v2` to it.
#define DRIVER_NAMED(name, ...)                                                  \
  ([] {                                                                          \
    static auto* function =                                                      \
        reinterpret_cast<decltype(&(name))>(stand_in::entry_point(__VA_ARGS__)); \
    return function;                                                             \
  }())
#define DRIVER(name) DRIVER_NAMED(name, #name)

/// The driver's call, in the current context, with the runtime's kind of result.
#define FORWARD(name, ...)                                                         \
  stand_in::finish([&] {                                                           \
    const CUresult bound = stand_in::bind_context();                               \
    return bound != CUDA_SUCCESS ? bound : DRIVER_NAMED(name, #name)(__VA_ARGS__); \
  }())
