// Finds the pointers among a launch's parameters, and among those of a graph's kernels.
#pragma once

#include <map>
#include <memory>

#include "interpose/native/kernel_layouts.h"
#include "pools/heat/use_log.h"

namespace spillway {

class LaunchReader {
 public:
  /// For a launch that the driver has accepted. `function` may be a `CUkernel`.
  void see_launch(UseLog& log, CUfunction function, void** parameters, void** extra) noexcept;

  void forget_layouts() noexcept { layouts_.forget(); }

  /// A graph is read once, when it is instantiated or updated, and counted at each launch.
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
