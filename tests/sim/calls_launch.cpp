// Launches. A kernel from a module or from `simcuda_kernel` has parameters and runs no code. It
// only touches the byte behind each pointer that is a parameter of its own. Any other function
// stands for one whose code takes device memory at its launch, and no argument is looked at.
#include <cstring>

#include "tests/sim/kernels.h"
#include "tests/sim/memory.h"
#include "tests/sim/migration.h"
#include "tests/sim/work.h"

using namespace sim;

namespace {

std::map<const void*, Kernel>& kernels() {
  static auto* all = new std::map<const void*, Kernel>;
  return *all;
}

void describe(const void* handle, bool is_library_kernel, size_t index, size_t* offset,
              size_t* size) {
  const auto found = kernels().find(handle);
  require(found != kernels().end() && found->second.is_library_kernel == is_library_kernel,
          CUDA_ERROR_INVALID_HANDLE);
  require(index < found->second.sizes.size());
  *offset = found->second.offset_of(index);
  *size = found->second.sizes[index];
}

/// A parameter that only looks like a pointer is harmless, unless it lies within an allocation.
std::vector<CUdeviceptr> pointers_among(const Kernel& kernel, void** parameters) {
  std::vector<CUdeviceptr> pointers;
  for (size_t at = 0; parameters != nullptr && at < kernel.sizes.size(); ++at) {
    if (kernel.sizes[at] != sizeof(CUdeviceptr)) continue;
    std::memcpy(&pointers.emplace_back(), parameters[at], sizeof(CUdeviceptr));
  }
  return pointers;
}

/// A real kernel's fault shows at a later call. Here the launch itself fails.
void launch(CUfunction function, CUstream handle, void** parameters) {
  Stream& stream = stream_of(handle);
  const std::vector<CUdeviceptr> pointers = pointers_among(kernels()[function], parameters);
  for (const CUdeviceptr pointer : pointers) {
    const Allocation* memory = allocation_around(pointer);
    require(memory == nullptr || stream.capture || can_reach(*stream.context, *memory),
            CUDA_ERROR_ILLEGAL_ADDRESS);
  }
  enqueue(stream, [pointers, device = stream.context->device] {
    if (timing::is_on()) return true;  // `simcuda_run_kernel` touches the true ranges instead.
    for (const CUdeviceptr pointer : pointers) touch(pointer, 1, device);
    return true;
  });
  if (!stream.capture) return;
  auto node = std::make_shared<KernelNode>(function);
  for (const size_t size : kernels()[function].sizes) {
    const auto* bytes = static_cast<const char*>(*parameters++);
    node->parameters.push_back(node->values.emplace_back(bytes, bytes + size).data());
  }
  stream.capture->kernels.push_back(node);
}

}  // namespace

void* sim::add_kernel(Kernel kernel) {
  size_t number = 1;  // Handles are used again, as the driver's may be.
  while (kernels().contains(reinterpret_cast<void*>(number << 40))) ++number;
  void* handle = reinterpret_cast<void*>(number << 40);
  kernels()[handle] = std::move(kernel);
  return handle;
}

void sim::unload_kernels(const void* module) {
  std::erase_if(kernels(), [&](const auto& entry) {
    return entry.second.module == module || entry.second.module == nullptr;
  });
}

SIM_EXPORT void* simcuda_kernel(const size_t* sizes, int count, int is_library_kernel) {
  const std::lock_guard locked(big_lock());
  return add_kernel({{sizes, sizes + count}, is_library_kernel != 0});
}

#define SIM_LAUNCH(name, since, stream, ...) \
  SIM_CALL(name, since, (__VA_ARGS__),       \
           { kernels().contains(function) ? launch(function, stream, parameters) : load_code(); })
#define SHAPE unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned

SIM_LAUNCH(cuLaunchKernel, 4000, stream, CUfunction function, SHAPE, CUstream stream,
           void** parameters, void**);
SIM_LAUNCH(cuLaunchCooperativeKernel, 9000, stream, CUfunction function, SHAPE, CUstream stream,
           void** parameters);
SIM_LAUNCH(cuLaunchKernelEx, 11060, shape->hStream, const CUlaunchConfig* shape,
           CUfunction function, void** parameters, void**);
SIM_LAUNCH(cuLaunchKernelEx_ptsz, 11060, per_thread(shape->hStream), const CUlaunchConfig* shape,
           CUfunction function, void** parameters, void**);

SIM_CALL(cuFuncGetParamInfo, 12040,
         (CUfunction function, size_t index, size_t* offset, size_t* size),
         { describe(function, false, index, offset, size); });
SIM_CALL(cuKernelGetParamInfo, 12040, (CUkernel kernel, size_t index, size_t* offset, size_t* size),
         { describe(kernel, true, index, offset, size); });

SIM_CALL(cuGraphNodeGetType, 10000, (CUgraphNode node, CUgraphNodeType* type), {
  const auto* known = reinterpret_cast<KernelNode*>(node);
  *type = known == nullptr          ? CU_GRAPH_NODE_TYPE_HOST
          : known->child != nullptr ? CU_GRAPH_NODE_TYPE_GRAPH
                                    : CU_GRAPH_NODE_TYPE_KERNEL;
});

SIM_CALL(cuGraphChildGraphNodeGetGraph, 10000, (CUgraphNode node, CUgraph* child),
         { *child = reinterpret_cast<KernelNode*>(node)->child; });

SIM_CALL(cuGraphKernelNodeGetParams_v2, 12000,
         (CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS* answer), {
           auto& node = *reinterpret_cast<KernelNode*>(handle);
           *answer = {.func = node.function, .kernelParams = node.parameters.data()};
         });
