// Who holds what on one device, by stream, by pool and by call site, and over time.
#pragma once

#include <map>
#include <string>

#include "pools/journal.h"
#include "pools/site_accounts.h"
#include "pools/sizing.h"
#include "pools/timeline.h"
#include "pools/usage.h"

namespace spillway {

class Accounts {
 public:
  /// Ended streams that hold nothing keep entries of their own up to this many.
  static constexpr size_t most_ended_streams = 64;

  /// The journal may be null.
  explicit Accounts(Journal* journal) : journal_(journal) {}

  /// Finds or starts a stream's entry. The reference is good until `close_stream`.
  StreamUsage& open_stream(std::uint64_t id, int thread_id, const std::string& name);
  void close_stream(std::uint64_t id, const std::string& name);

  /// Must come before a site's request is counted. Only this call can throw.
  void prepare(SiteId site) {
    if (site != no_site) [[unlikely]] {
      sites_.prepare(site);
    }
  }

  void allocated(const Block& block) noexcept {
    add(*block.stream, block.site, block.page->listed_as, block.requested(), block.padding);
    pooled_bytes_.add(block.requested());
    footprints_ += sizing::footprint(block.requested());
    note(Journal::Action::allocate, block.address, block.requested(), *block.stream);
  }

  void freed(const Block& block) noexcept {
    subtract(*block.stream, block.site, block.page->listed_as, block.requested(), block.padding);
    pooled_bytes_.subtract(block.requested());
    footprints_ -= sizing::footprint(block.requested());
    note(Journal::Action::free, block.address, block.requested(), *block.stream);
  }

  /// Not every native block has an address, so the journal knows them by that of `block` itself.
  void allocated(const NativeBlock& block) noexcept;
  void freed(const NativeBlock& block) noexcept;

  /// They were still live when their context ended.
  void leaked(SiteId site, size_t bytes) noexcept;
  void refused(StreamUsage& stream, SiteId site, size_t bytes) noexcept;
  void page_added(const Page& page) noexcept;
  void page_removed(const Page& page) noexcept;
  void page_changed(PoolKind kind, const Extent& before, const Extent& after) noexcept;
  void tick() noexcept { timeline_.end_sample(Sample::Clock::now()); }

  /// The live bytes without the native ones, which no rule of the pools' should follow.
  /// A dedicated page raises the peak by its size for just as long as it is there.
  const Gauge& pooled_bytes() const noexcept { return pooled_bytes_; }

  /// What the same blocks would take if each came from the driver.
  size_t footprints() const noexcept { return footprints_; }
  void describe(DeviceUsage& usage);

 private:
  void add(StreamUsage& stream, SiteId site, PoolKind kind, size_t bytes, size_t padding) noexcept {
    if (site != no_site) [[unlikely]] {
      sites_.allocated(site, bytes, timeline_.bytes_in_use().peak);
    }
    BlockUsage& usage = stream.pools.of(kind);
    ++usage.number_allocs;
    usage.bytes_in_use += bytes;
    usage.bytes_padding += padding;
    ++stream.requests;
    stream.bytes_in_use.add(bytes);
    size_t& largest = pools_.of(kind).largest_alloc;
    largest = std::max(largest, bytes);
    timeline_.allocated(bytes);
  }

  void subtract(StreamUsage& stream, SiteId site, PoolKind kind, size_t bytes,
                size_t padding) noexcept {
    if (site != no_site) [[unlikely]] {
      sites_.freed(site, bytes, timeline_.bytes_in_use().peak);
    }
    BlockUsage& usage = stream.pools.of(kind);
    --usage.number_allocs;
    usage.bytes_in_use -= bytes;
    usage.bytes_padding -= padding;
    stream.bytes_in_use.subtract(bytes);
    timeline_.freed(bytes);
  }

  void note(Journal::Action action, Address address, size_t bytes,
            const StreamUsage& stream) noexcept {
    if (journal_ != nullptr) [[unlikely]] {
      journal_->note(action, address, bytes, stream);
    }
  }

  void fold_ended_streams();

  Journal* journal_;
  Gauge pooled_bytes_;
  size_t footprints_ = 0;
  PerPool<PoolUsage> pools_{};  ///< Their `blocks` are summed from the streams when asked for.
  size_t bytes_leaked_ = 0;
  std::uint64_t refusals_ = 0;
  std::uint64_t driver_allocs_ = 0;
  std::map<std::uint64_t, StreamUsage> streams_;
  SiteAccounts sites_;
  Timeline timeline_;
};

}  // namespace spillway
