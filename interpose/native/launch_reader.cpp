#include "interpose/native/launch_reader.h"

namespace spillway {

/// Appends to `found` each word of a launch's parameters that may be a pointer into `addresses`. A
/// launch passes its parameters either as an array of pointers, or packed in one buffer through
/// `extra`.
static void scan(const KernelLayouts::Layout* layout, void** parameters, void** extra,
                 const WatchedAddresses& addresses, std::vector<Address>& found) {
  if (layout == nullptr) return;
  if (parameters != nullptr) {
    for (const KernelLayouts::Parameter& each : *layout) {
      addresses.scan(*parameters++, each.size, each.offset, found);
    }
    return;
  }
  const void* buffer = nullptr;
  size_t size = 0;
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<const size_t*>(extra[1]);
  }
  if (buffer != nullptr) addresses.scan(buffer, size, 0, found);
}

void LaunchReader::see_launch(UseLog& log, CUfunction function, void** parameters,
                              void** extra) noexcept try {
  const KernelLayouts::Layout* layout = layouts_.of(function);
  log.add_launch(reinterpret_cast<Address>(function), [&](const auto& addresses, auto& found) {
    scan(layout, parameters, extra, addresses, found);
  });
} catch (const std::exception&) {
  // The launch has succeeded, and a failure to log it must not fail the call.
}

void LaunchReader::read_graph(CUgraphExec instance, CUgraph graph,
                              const WatchedAddresses& addresses) {
  auto nodes = std::make_shared<Nodes>();
  read_nodes(graph, addresses, *nodes);
  const LockGuard locked(lock_);
  graphs_[instance] = std::move(nodes);
}

void LaunchReader::read_nodes(CUgraph graph, const WatchedAddresses& addresses, Nodes& nodes) {
  size_t count = 0;
  if (driver().cuGraphGetNodes(graph, nullptr, &count) != CUDA_SUCCESS || count == 0) return;
  std::vector<CUgraphNode> handles(count);
  if (driver().cuGraphGetNodes(graph, handles.data(), &count) != CUDA_SUCCESS) return;
  for (CUgraphNode handle : handles) {
    CUgraphNodeType type{};
    CUDA_KERNEL_NODE_PARAMS launch{};
    CUgraph child = nullptr;
    if (driver().cuGraphNodeGetType(handle, &type) != CUDA_SUCCESS) continue;
    if (type == CU_GRAPH_NODE_TYPE_KERNEL &&
        driver().cuGraphKernelNodeGetParams_v2(handle, &launch) == CUDA_SUCCESS) {
      Node& node = nodes.emplace_back();
      node.function =
          launch.func != nullptr ? launch.func : reinterpret_cast<CUfunction>(launch.kern);
      scan(layouts_.of(node.function), launch.kernelParams, launch.extra, addresses, node.pointers);
    } else if (type == CU_GRAPH_NODE_TYPE_GRAPH &&
               driver().cuGraphChildGraphNodeGetGraph(handle, &child) == CUDA_SUCCESS) {
      read_nodes(child, addresses, nodes);
    }
  }
}

void LaunchReader::see_launch(UseLog& log, CUgraphExec instance) {
  std::shared_ptr<const Nodes> nodes;
  {
    const LockGuard locked(lock_);
    const auto found = graphs_.find(instance);
    if (found != graphs_.end()) nodes = found->second;
  }
  if (nodes == nullptr) {
    return log.add(
        {.kind = UseEvent::Kind::unread_graph, .address = reinterpret_cast<Address>(instance)});
  }
  for (const Node& node : *nodes) {
    log.add_launch(reinterpret_cast<Address>(node.function), [&](const auto& /*all*/, auto& found) {
      found.insert(found.end(), node.pointers.begin(), node.pointers.end());
    });
  }
}

void LaunchReader::forget(CUgraphExec instance) {
  const LockGuard locked(lock_);
  graphs_.erase(instance);
}

}  // namespace spillway
