// One device's statistics: how much memory is held by each account (a host thread or a CUDA
// stream), each pool and each call site, and how that changes over time. The arena's lock guards
// them.
#pragma once

#include "pools/stats/accounts.h"
#include "pools/stats/site_stats.h"
#include "pools/stats/timeline.h"

namespace spillway {

class Stats {
 public:
  explicit Stats(TraceSink* trace) : trace_(trace) {}

  Accounts& accounts() noexcept { return accounts_; }

  /// Makes room for a site's figures. Call this before a request of that site is counted. It may
  /// throw, so that the calls which count don't have to.
  void prepare(SiteId site) {
    if (site != no_site) [[unlikely]] {
      prepare_site(site);
    }
  }

  /// Charges `site` with a live block that was counted without a site. It may throw.
  void attribute(size_t bytes, SiteId site);

  void allocated(const Block& block) noexcept {
    add(*block.account, block.site, block.segment->listed_as, block.requested(), block.padding);
    note(TraceSink::Action::allocate, block);
  }

  void freed(const Block& block) noexcept {
    subtract(*block.account, block.site, block.segment->listed_as, block.requested(),
             block.padding);
    note(TraceSink::Action::free, block);
    if (block.stream_ordered) [[unlikely]] {
      of(Call::async).bytes_in_use -= block.requested();
    }
  }

  /// Recounts a stand-in under `cuMemAllocAsync`, just after `allocated` has counted it under
  /// `cuMemAlloc`.
  void mark_stream_ordered(Block& block) noexcept;

  void allocated(NativeBlock& block) noexcept;
  void freed(const NativeBlock& block) noexcept;

  /// Records bytes that were still live when their context was destroyed.
  void leaked(SiteId site, size_t bytes) noexcept;
  void refused(Account& account, SiteId site, size_t bytes, Call call) noexcept;
  void segment_added(const Segment& segment) noexcept;
  void segment_removed(const Segment& segment) noexcept;
  void segment_changed(const Segment& segment, Split before, Split after) noexcept;
  void backend_cache_changed(size_t before, size_t after) noexcept;
  void tick() noexcept { timeline_.end_sample(Sample::Clock::now()); }

  /// Whether any device memory is held that SPILLWAY_POOL=off wouldn't hold in the same way.
  bool has_pooled_memory() const noexcept;

  /// `busy` is the device bytes of busy segments, and `live` the bytes of all their live blocks.
  void describe(DeviceUsage& usage, size_t busy, size_t live, std::uint64_t wanted_account);

  size_t bytes_in_use() const noexcept { return timeline_.bytes_in_use().now; }

  /// Fills in only the live bytes and the counts of requests, which are quick to gather.
  void describe_totals(DeviceUsage& usage) const noexcept;

 private:
  CallUsage& of(Call call) noexcept { return calls_[static_cast<size_t>(call)]; }
  void prepare_site(SiteId site);
  void change(PoolKind kind, Call call, Split before, Split after) noexcept;

  void add(Account& account, SiteId site, PoolKind kind, size_t bytes, size_t padding) noexcept {
    if (sites_ != nullptr) [[unlikely]] {
      sites_->allocated(site, bytes);
    }
    account.pools.of(kind) += {1, bytes, padding};
    ++account.requests;
    account.bytes_in_use.add(bytes);
    size_t& largest = pools_.of(kind).largest_alloc;
    largest = std::max(largest, bytes);
    timeline_.allocated(bytes);
  }

  void subtract(Account& account, SiteId site, PoolKind kind, size_t bytes,
                size_t padding) noexcept {
    if (sites_ != nullptr) [[unlikely]] {
      sites_->freed(site, bytes);
    }
    account.pools.of(kind) += {-size_t{1}, -bytes, -padding};
    account.bytes_in_use.subtract(bytes);
    timeline_.freed(bytes);
  }

  void note(TraceSink::Action action, const Block& block) noexcept {
    if (trace_ != nullptr) [[unlikely]] {
      trace_->note(action, {block.address, block.address, block.requested(), block.site},
                   *block.account);
    }
  }

  void note(TraceSink::Action action, const NativeBlock& block) noexcept;

  TraceSink* trace_;  ///< Null unless requests are being traced.

  /// Each pool's `blocks` stays empty here. `describe` sums it from the accounts.
  PerPool<PoolUsage> pools_{};

  /// The requests and live bytes of `Call::plain` aren't kept here. `describe` derives them from
  /// the totals.
  PerCall calls_{};

  size_t bytes_leaked_ = 0;
  std::uint64_t refusals_ = 0;
  std::uint64_t driver_allocs_ = 0;
  Accounts accounts_;
  std::unique_ptr<SiteStats> sites_;  ///< Null until a request has had a site.
  Timeline timeline_;
};

}  // namespace spillway
