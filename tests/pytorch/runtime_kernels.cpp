// The stand-in runtime's kernels, which are dropped, and the calls that nvcc emits for them.
#include <tuple>

#include "tests/pytorch/runtime.h"

using namespace stand_in;

namespace {

thread_local std::tuple<dim3, dim3, size_t, void*> configuration;

cudaError_t drop_a_launch() { return finish(bind_context()); }

}  // namespace

// NOLINTBEGIN(clang-diagnostic-reserved-*): the names are nvcc's.
#pragma GCC visibility push(default)
extern "C" {

void** __cudaRegisterFatBinary(void* /*image*/) {
  static void* module = nullptr;
  return &module;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  std::tie(*grid, *block, *shared, *stream) = configuration;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(void** kernel, void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel() { return drop_a_launch(); }
}
#pragma GCC visibility pop
// NOLINTEND(clang-diagnostic-reserved-*)

cudaError_t cudaLaunchKernel(const void* /*function*/, dim3 /*grid*/, dim3 /*block*/,
                             void** /*arguments*/, size_t /*shared*/, cudaStream_t /*stream*/) {
  return drop_a_launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* /*configuration*/,
                                const void* /*function*/, void** /*arguments*/) {
  return drop_a_launch();
}

cudaError_t cudaFuncSetAttribute(const void* /*function*/, cudaFuncAttribute /*which*/,
                                 int /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  *attributes = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* /*function*/, int /*threads*/, size_t /*shared*/, unsigned /*flags*/) {
  *blocks = 2;
  return cudaSuccess;
}
