// Finds a device's segment by any address in it.
#pragma once

#include <atomic>
#include <deque>

#include "pools/core/block.h"

namespace spillway {

/// A treap under a sequence lock. Nodes are recycled and never freed, so `may_contain` can read the
/// tree while it changes. All other calls are for one thread at a time.
class SegmentMap {
 public:
  /// Makes room for one more segment. Only this call can throw.
  void prepare();
  void insert(Segment& segment) noexcept;
  void erase(const Segment& segment) noexcept;

  /// The lowest segment that ends above `address`, or null.
  Segment* first_from(Address address) const noexcept;

  Segment* find(Address address) const noexcept {
    Segment* segment = first_from(address);
    return segment != nullptr && segment->extent.base <= address ? segment : nullptr;
  }

  /// Takes no lock and never waits. It errs towards true if another thread changes the map.
  bool may_contain(Address address) const noexcept;

 private:
  struct Node;
  using Link = std::atomic<Node*>;

  struct Node {
    std::uint64_t priority() const noexcept;
    Link& towards(Address address) noexcept { return address < base ? lower : higher; }

    std::atomic<Address> base;
    std::atomic<Address> end;
    Link lower;
    Link higher;
    Segment* segment;
  };

  Link root_{nullptr};
  std::atomic<std::uint64_t> version_{0};  ///< Odd during a change.
  Node* spare_ = nullptr;                  ///< A list through `Node::higher`.
  std::deque<Node> nodes_;
};

}  // namespace spillway
