// Finds the pointers among a launch's parameters, and among those of a graph's kernels.
#pragma once

#include <map>
#include <memory>

#include "interpose/native/kernel_layouts.h"
#include "pools/heat/use_log.h"

namespace spillway {

class LaunchReader {
 public:
  explicit LaunchReader(UseLog& log) : log_(log) {}

  /// For a launch that the driver has accepted. `function` may be a `CUkernel`.
  void see_launch(CUfunction function, void** parameters, void** extra) noexcept;

  void forget_layouts() noexcept { layouts_.forget(); }

  /// A graph is read once, when it is instantiated or updated, and counted at each launch.
  void read_graph(CUgraphExec instance, CUgraph graph);
  void see_launch(CUgraphExec instance);
  void forget(CUgraphExec instance);

 private:
  struct Node {
    CUfunction function = nullptr;
    std::vector<Address> pointers;
  };
  using Nodes = std::vector<Node>;

  void read_nodes(CUgraph graph, Nodes& nodes);

  UseLog& log_;
  KernelLayouts layouts_;
  SpinLock lock_;
  std::map<CUgraphExec, std::shared_ptr<const Nodes>> graphs_ GUARDED_BY(lock_);
};

}  // namespace spillway
