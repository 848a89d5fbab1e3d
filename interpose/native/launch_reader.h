// Finds the device pointers among the parameters of a kernel launch or of a graph's kernels, and
// adds them to the use log. That is how Spillway learns which memory the GPU uses.
#pragma once

#include <map>
#include <memory>

#include "interpose/native/kernel_layouts.h"
#include "pools/heat/use_log.h"

namespace spillway {

class LaunchReader {
 public:
  /// Logs a launch that the driver has accepted. `function` may also be a `CUkernel`.
  void see_launch(UseLog& log, CUfunction function, void** parameters, void** extra) noexcept;

  /// Drops the cached layouts of kernels' parameters. Call this when kernel handles may be reused.
  void forget_layouts() noexcept { layouts_.forget(); }

  /// `read_graph` records the pointers of a graph's kernels when the graph is instantiated or
  /// updated. `see_launch` then logs them at each launch, or logs that the graph was never
  /// read.
  void read_graph(CUgraphExec instance, CUgraph graph, const WatchedAddresses& addresses);
  void see_launch(UseLog& log, CUgraphExec instance);
  void forget(CUgraphExec instance);

 private:
  struct Node {
    CUfunction function = nullptr;
    std::vector<Address> pointers;
  };
  using Nodes = std::vector<Node>;

  void read_nodes(CUgraph graph, const WatchedAddresses& addresses, Nodes& nodes);

  KernelLayouts layouts_;
  SpinLock lock_;
  std::map<CUgraphExec, std::shared_ptr<const Nodes>> graphs_ GUARDED_BY(lock_);
};

}  // namespace spillway
