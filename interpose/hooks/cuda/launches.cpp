// Launches and graphs, which show on a full device what memory is used.
#include "interpose/hooks/cuda/budgeted_call.h"
#include "interpose/hooks/cuda/out_of_memory.h"

using namespace spillway;

namespace {

/// A launch during a capture only makes a node, which is counted when its graph is launched.
CUresult seen(CUresult result, CUfunction function, void** parameters, void** extra) {
  if (UseLog::is_any_watching() && result == CUDA_SUCCESS && !Captures::any()) [[unlikely]] {
    for_each_watching_log([&](UseLog& log) {
      Library::running()->launch_reader().see_launch(log, function, parameters, extra);
    });
  }
  return result;
}

CUresult launch(const auto& real, CUfunction function, unsigned grid_x, unsigned grid_y,
                unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                unsigned shared_bytes, CUstream stream, void** parameters, auto... extra) {
  return seen(call_with_oom_retry_here(real, function, grid_x, grid_y, grid_z, block_x, block_y,
                                       block_z, shared_bytes, stream, parameters, extra...),
              function, parameters, std::array<void**, 2>{extra...}[0]);
}

CUresult launch_as_configured(const auto& real, const CUlaunchConfig* configuration,
                              CUfunction function, void** parameters, void** extra) {
  return seen(call_with_oom_retry_here(real, configuration, function, parameters, extra), function,
              parameters, extra);
}

/// Under `order` only a device that has spilled pays for reading a graph.
void read_graph(Library& library, CUgraphExec instance, CUgraph graph) {
  if (UseLog::is_any_watching() || library.settings().placement == Placement::use) {
    WatchedAddresses addresses;
    for_each_device([&](Device& device) { addresses.include(device.uses().log.addresses()); });
    library.launch_reader().read_graph(instance, graph, addresses);
  } else {
    library.launch_reader().forget(instance);
  }
}

CUresult instantiate(const auto& real, CUgraphExec* instance, CUgraph graph, auto... rest) {
  return on_success(call_with_oom_retry_here(real, instance, graph, rest...),
                    [&](Library& library) { read_graph(library, *instance, graph); });
}

CUresult update(const auto& real, CUgraphExec instance, CUgraph graph, auto... rest) {
  return on_success(real(instance, graph, rest...),
                    [&](Library& library) { read_graph(library, instance, graph); });
}

CUresult destroy(Library& library, const auto& real, CUgraphExec instance) {
  library.launch_reader().forget(instance);
  return real(instance);
}

/// Before the call, as another thread may get the handles at once. And after it, as another may
/// have asked about the old kernels meanwhile.
CUresult unload(Library& library, const auto& real, auto code) {
  library.launch_reader().forget_layouts();
  const CUresult result = real(code);
  library.launch_reader().forget_layouts();
  return result;
}

}  // namespace

SPILLWAY_INLINE_HOOK(cuLaunchKernel, launch);
SPILLWAY_INLINE_HOOK(cuLaunchKernel_ptsz, launch);
SPILLWAY_INLINE_HOOK(cuLaunchKernelEx, launch_as_configured);
SPILLWAY_INLINE_HOOK(cuLaunchKernelEx_ptsz, launch_as_configured);
SPILLWAY_HOOK(cuLaunchCooperativeKernel, launch);
SPILLWAY_HOOK(cuLaunchCooperativeKernel_ptsz, launch);
SPILLWAY_HOOK(cuGraphInstantiate, instantiate);
SPILLWAY_HOOK(cuGraphInstantiate_v2, instantiate);
SPILLWAY_HOOK(cuGraphInstantiateWithFlags, instantiate);
SPILLWAY_HOOK(cuGraphInstantiateWithParams, instantiate);
SPILLWAY_HOOK(cuGraphInstantiateWithParams_ptsz, instantiate);
SPILLWAY_HOOK(cuGraphExecUpdate, update);
SPILLWAY_HOOK(cuGraphExecUpdate_v2, update);
SPILLWAY_HOOK(cuGraphExecDestroy, WITH_LIBRARY(destroy));
SPILLWAY_HOOK(cuModuleUnload, WITH_LIBRARY(unload));
SPILLWAY_HOOK(cuLibraryUnload, WITH_LIBRARY(unload));
