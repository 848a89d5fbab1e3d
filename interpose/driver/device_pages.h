// One context's pages, from the real `cuMemAlloc`, and the wait that makes a freed block safe.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "interpose/driver/context_lifetimes.h"
#include "interpose/driver/events.h"
#include "pools/page_source.h"

namespace spillway {

class DevicePages final : public PageSource {
 public:
  DevicePages(CUcontext context, EventStocks& events, bool defers_frees)
      : context_(context), events_(events), defers_frees_(defers_frees) {}

  // `acquire` and `free_bytes` serve the context's own calls, so it is current for them.
  Status acquire(size_t bytes, Extent& extent) override;
  void release(const Extent& extent) noexcept override;
  Status wait() override;
  Status rehearse() override;
  std::unique_ptr<Fence> fence(const Extent& page) noexcept override;
  Status free_bytes(size_t& bytes) override;
  Status free_bytes_beside(const Extent& page, size_t& bytes) override;
  bool still_owns(const Extent& extent) const noexcept override {
    return extent.lifetime == lifetime();
  }

  /// Makes plain copies wait throughout the context, for memory that has no such flag of its own.
  CUresult make_copies_synchronous();

  /// Peers are the contexts whose work can reach this one's memory.
  void add_peer(CUcontext peer);
  void remove_peer(CUcontext peer) noexcept;

  /// Disowns every page. The handle may come back as a new context.
  void end() noexcept;

  CUcontext context() const noexcept { return context_; }
  std::uint64_t lifetime() const noexcept { return lifetime_.load(std::memory_order_acquire); }

 private:
  /// Stops at the first result that isn't `ok`. Needs `context_lifetimes`.
  template <class Visit>
  Status for_each_peer(Visit visit);
  Status wait_for_peers();

  CUcontext context_;
  EventStocks& events_;
  bool defers_frees_;
  std::atomic<std::uint64_t> lifetime_{0};

  std::atomic<size_t> peer_slots_{0};
  std::mutex peers_mutex_;
  std::vector<CUcontext> peers_;  ///< A removed peer leaves a null, so that the others don't move.
};

}  // namespace spillway
