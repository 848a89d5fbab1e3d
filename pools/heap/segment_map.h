// An ordered map of one device's segments, which finds the segment that contains any address.
#pragma once

#include <atomic>
#include <deque>

#include "pools/core/block.h"

namespace spillway {

/// A treap (a randomized binary search tree) with a sequence lock. Nodes are recycled and never
/// freed, so `may_contain` can read the tree while another thread changes it. No other method is
/// thread-safe.
class SegmentMap {
 public:
  /// Makes room for one more segment, and must come before each `insert`. No other method throws.
  void prepare();
  void insert(Segment& segment) noexcept;
  void erase(const Segment& segment) noexcept;

  /// Returns the lowest segment that ends above `address`, or null.
  Segment* first_from(Address address) const noexcept;

  Segment* find(Address address) const noexcept {
    Segment* segment = first_from(address);
    return segment != nullptr && segment->extent.base <= address ? segment : nullptr;
  }

  /// Returns false only if `address` is certainly in no segment. Takes no lock and never waits: if
  /// another thread changes the map during the search, the answer is true.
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
  Node* spare_ = nullptr;                  ///< Unused nodes, linked through `Node::higher`.
  std::deque<Node> nodes_;
};

}  // namespace spillway
