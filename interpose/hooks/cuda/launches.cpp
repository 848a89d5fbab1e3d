// Hooks for kernel launches, and for instantiating graphs. While a device is so full that its uses
// are being watched, the pointers among a kernel's parameters are added to the use log, from which
// Spillway learns which memory is hot. `cuGraphLaunch` is hooked in natives.cpp.
#include "interpose/hooks/cuda/budgeted_call.h"
#include "interpose/hooks/cuda/out_of_memory.h"

using namespace spillway;

namespace {

/// Logs a successful launch for each watched device, and returns `result`. Nothing is logged during
/// a capture. A captured launch only adds a node to a graph, and is counted when the graph is
/// launched.
CUresult log_launch(CUresult result, CUfunction function, void** parameters, void** extra) {
  Activity::note_work();
  if (UseLog::is_any_watching() && result == CUDA_SUCCESS && !Captures::any()) [[unlikely]] {
    for_each_watching_log([&](UseLog& log) {
      Library::running()->launch_reader().see_launch(log, function, parameters, extra);
    });
  }
  return result;
}

/// `extra` is a pack because `cuLaunchCooperativeKernel` lacks that parameter, which then counts as
/// null.
CUresult launch(const auto& real, CUfunction function, unsigned grid_x, unsigned grid_y,
                unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                unsigned shared_bytes, CUstream stream, void** parameters, auto... extra) {
  return log_launch(
      call_with_oom_retry_here(real, function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                               shared_bytes, stream, parameters, extra...),
      function, parameters, std::array<void**, 2>{extra...}[0]);
}

CUresult launch_as_configured(const auto& real, const CUlaunchConfig* configuration,
                              CUfunction function, void** parameters, void** extra) {
  return log_launch(call_with_oom_retry_here(real, configuration, function, parameters, extra),
                    function, parameters, extra);
}

/// Records the pointers of a graph's kernels for the graph's later launches. That takes driver
/// calls for every node, so except under SPILLWAY_PLACEMENT=use it is done only while launches
/// are watched.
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

/// Unloads a module or library, and drops the cached layouts of kernels' parameters twice. The
/// first time is before the call, because the driver may give the kernels' handles to another
/// thread at once. The second is after it, because another thread may have cached an old kernel
/// meanwhile.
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
