// Finds the pointers among a launch's parameters, and among those of a graph's kernels.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "interpose/driver/driver.h"
#include "interpose/placement/use_log.h"

namespace spillway {

class Kernels {
 public:
  explicit Kernels(UseLog& log) : log_(log) {}

  /// For a launch that the driver has accepted. `function` may be a `CUkernel`.
  void see_launch(CUfunction function, void** parameters, void** extra) noexcept;

  /// For when code has been unloaded, and its handles may be given to other kernels.
  void forget_layouts() noexcept { ++epoch_; }

  /// A graph is read once, when it is instantiated or updated, and counted at each launch.
  void read_graph(CUgraphExec instance, CUgraph graph);
  void see_launch(CUgraphExec instance);
  void forget(CUgraphExec instance);

 private:
  struct Parameter {
    size_t offset = 0;
    size_t size = 0;
  };

  struct Layout {
    std::uint64_t epoch = 0;
    bool is_known = false;
    std::vector<Parameter> parameters;
  };

  struct Node {
    CUfunction function = nullptr;
    std::vector<Address> pointers;
  };
  using Nodes = std::vector<Node>;

  std::shared_ptr<const Layout> layout_of(CUfunction function);
  static void scan(const Layout& layout, void** parameters, void** extra,
                   const WatchedAddresses& addresses, std::vector<Address>& found);
  void read_nodes(CUgraph graph, Nodes& nodes);

  UseLog& log_;
  std::atomic<std::uint64_t> epoch_{1};
  SpinLock lock_;
  std::unordered_map<CUfunction, std::shared_ptr<const Layout>> layouts_ GUARDED_BY(lock_);
  std::map<CUgraphExec, std::shared_ptr<const Nodes>> graphs_ GUARDED_BY(lock_);
};

}  // namespace spillway
