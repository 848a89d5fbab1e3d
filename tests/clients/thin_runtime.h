// A stand-in for NVIDIA's runtime, which can't start on the simulator. It reaches the driver as the
// real one does: `dlopen`, one `dlsym`, and `cuGetProcAddress` for everything else.
#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "interpose/driver/cuda_abi.h"

class ThinRuntime {
 public:
  /// Makes the first device's primary context current, or ends the program.
  ThinRuntime() {
    CUcontext context = nullptr;
    check(find<decltype(cuInit)>("cuInit")(0));
    check(find<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain")(&context, 0));
    check(find<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent")(context));
  }

  template <class Function>
  Function* find(const char* name) const {
    void* function = nullptr;
    if (look_up_(name, &function, version, 0) != CUDA_SUCCESS) fail("the driver lacks a call");
    return reinterpret_cast<Function*>(function);
  }

  /// One of the simulator's own calls.
  template <class Function>
  Function* exported(const char* name) const {
    void* function = driver_ != nullptr ? dlsym(driver_, name) : nullptr;
    if (function == nullptr) fail(dlerror());
    return reinterpret_cast<Function*>(function);
  }

  void check(CUresult result) const {
    const char* text = "unknown error";
    if (result == CUDA_SUCCESS) return;
    find<decltype(cuGetErrorString)>("cuGetErrorString")(result, &text);
    fail(text);
  }

 private:
  static constexpr int version = 11080;

  [[noreturn]] static void fail(const char* text) {
    std::fflush(stdout);
    std::fprintf(stderr, "CUDA error: %s\n", text);
    std::exit(1);
  }

  void* driver_ = dlopen("libcuda.so.1", RTLD_NOW);
  decltype(cuGetProcAddress)* look_up_ = exported<decltype(cuGetProcAddress)>("cuGetProcAddress");

 public:
  decltype(cuMemAlloc_v2)* const malloc = find<decltype(cuMemAlloc_v2)>("cuMemAlloc");
  decltype(cuMemFree_v2)* const free = find<decltype(cuMemFree_v2)>("cuMemFree");
};
