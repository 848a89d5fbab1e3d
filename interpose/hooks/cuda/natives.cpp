// Hooks for managed memory, CUDA arrays (textures and surfaces) and the memory of graphs'
// allocation nodes. The driver allocates all of these itself. Spillway counts them, but can't spill
// them.
#include "interpose/driver/array_size.h"
#include "interpose/hooks/cuda/budgeted_call.h"
#include "interpose/hooks/cuda/out_of_memory.h"

using namespace spillway;
using Kind = NativeAllocations::Kind;

namespace {

CUresult allocate_managed(const auto& real, CUdeviceptr* pointer, size_t bytes, unsigned flags) {
  return on_success(call_with_oom_retry_here(real, pointer, bytes, flags), [&](Library& library) {
    const ThreadContext* current = this_thread.current();
    if (current == nullptr) return;
    const NativeBlock block{current->account, bytes, Call::managed, library.call_sites().here()};
    library.natives().add(Kind::pointer, *pointer,
                          {CountedBlock::count(current->context->device().allocator(), block),
                           current->context->cuda().handle()});
  });
}

CUDA_ARRAY3D_DESCRIPTOR in_3d(const CUDA_ARRAY3D_DESCRIPTOR& array) { return array; }
CUDA_ARRAY3D_DESCRIPTOR in_3d(const CUDA_ARRAY_DESCRIPTOR& array) {
  return {array.Width, array.Height, 0, array.Format, array.NumChannels, 0};
}

/// Lets the allocator's slow path make the program's call to create an array.
struct ArraySource final : NativeSource {
  explicit ArraySource(std::function<CUresult()> create) : create(std::move(create)) {}

  Status allocate() override { return to_status(create()); }
  Status spill(size_t& /*device_bytes*/, std::string& why_not) override {
    why_not = "CUDA arrays (textures and surfaces) have to stay on the device";
    return Status::out_of_memory;
  }

  std::function<CUresult()> create;
};

CUresult create_array(Library& library, const auto& real, auto* array, const auto* shape,
                      auto... levels) {
  const size_t bytes =
      array != nullptr && shape != nullptr ? array_size(in_3d(*shape), levels...) : 0;
  const ThreadContext* current =
      bytes > 0 && bytes <= sizing::largest_request ? this_thread.current() : nullptr;
  if (current == nullptr) return call_with_oom_retry_here(real, array, shape, levels...);

  Context& context = *current->context;
  NativeBlock block{current->account, bytes, Call::array};
  ArraySource source([&] { return real(array, shape, levels...); });
  CallStack stack;
  const Outcome outcome = allocate_in_budget(library, context.device(), source, block, stack);
  return on_success(to_result(outcome.status), [&](Library& /*library*/) {
    library.natives().add(Kind::array, reinterpret_cast<Address>(*array),
                          {{context.device().allocator(), block}, context.cuda().handle()});
  });
}

CUresult destroy_array(Library& library, const auto& real, auto array) {
  return library.natives().release(Kind::array, reinterpret_cast<Address>(array), nullptr,
                                   [&] { return real(array); });
}

/// Asks the driver how much memory it holds for the device's graphs, and updates Spillway's count.
void follow_graph_memory(Library& library, std::optional<CUdevice> ordinal) {
  Device* device = ordinal ? library.registry().device_for(*ordinal) : nullptr;
  if (device == nullptr) return;
  Account& account = this_thread.account_on(*device);
  library.graph_memory().follow(*ordinal, device->allocator(), [&](size_t bytes) {
    return NativeBlock{&account, bytes, Call::graph, library.call_sites().here()};
  });
}

CUresult add_allocation_node(Library& library, const auto& real, auto... arguments) {
  library.graph_memory().note_allocation_node();
  return real(arguments...);
}

CUresult add_node(Library& library, const auto& real, auto... arguments) {
  const auto* node = std::get<CUgraphNodeParams*>(std::tuple(arguments...));
  return node != nullptr && node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC
             ? add_allocation_node(library, real, arguments...)
             : real(arguments...);
}

/// Hook for `cuGraphLaunch` and `cuGraphUpload`. Both may allocate the graph's memory, but only a
/// launch counts as a use of the kernels' pointers.
CUresult launch_graph(const auto& real, CUgraphExec graph, CUstream stream) {
  return on_success(call_with_oom_retry_here(real, graph, stream), [&](Library& library) {
    Activity::note_work();
    if (UseLog::is_any_watching() && !Captures::any() &&
        std::string_view(real.name).starts_with("cuGraphLaunch")) {
      for_each_watching_log([&](UseLog& log) { library.launch_reader().see_launch(log, graph); });
    }
    if (!library.graph_memory().any_nodes()) return;
    follow_graph_memory(library, device_of(context_of(real.stream(stream))));
  });
}

CUresult trim_graph_memory(const auto& real, CUdevice device) {
  return on_success(real(device), [&](Library& library) {
    if (library.graph_memory().any_nodes()) follow_graph_memory(library, device);
  });
}

}  // namespace

SPILLWAY_HOOK(cuMemAllocManaged, allocate_managed);
SPILLWAY_HOOK(cuArrayCreate_v2, WITH_LIBRARY(create_array));
SPILLWAY_HOOK(cuArray3DCreate_v2, WITH_LIBRARY(create_array));
SPILLWAY_HOOK(cuMipmappedArrayCreate, WITH_LIBRARY(create_array));
SPILLWAY_HOOK(cuArrayDestroy, WITH_LIBRARY(destroy_array));
SPILLWAY_HOOK(cuMipmappedArrayDestroy, WITH_LIBRARY(destroy_array));
SPILLWAY_HOOK(cuGraphAddMemAllocNode, WITH_LIBRARY(add_allocation_node));
SPILLWAY_HOOK(cuGraphAddNode, WITH_LIBRARY(add_node));
SPILLWAY_HOOK(cuGraphAddNode_v2, WITH_LIBRARY(add_node));
SPILLWAY_HOOK(cuGraphUpload, launch_graph);
SPILLWAY_HOOK(cuGraphUpload_ptsz, launch_graph);
SPILLWAY_HOOK(cuGraphLaunch, launch_graph);
SPILLWAY_HOOK(cuGraphLaunch_ptsz, launch_graph);
SPILLWAY_HOOK(cuDeviceGraphMemTrim, trim_graph_memory);
