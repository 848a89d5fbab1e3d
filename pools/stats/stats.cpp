#include "pools/stats/stats.h"

#include <span>

namespace spillway {

static Split host_part(const NativeBlock& block) { return {.host = block.host_bytes}; }

void Stats::prepare_site(SiteId site) {
  if (sites_ == nullptr) {
    sites_ = std::make_unique<SiteStats>(timeline_.bytes_in_use(), timeline_.allocations());
  }
  sites_->prepare(site);
}

void Stats::attribute(size_t bytes, SiteId site) {
  prepare_site(site);
  sites_->freed(no_site, bytes);
  sites_->allocated(site, bytes);
}

void Stats::mark_stream_ordered(Block& block) noexcept {
  block.stream_ordered = true;
  ++of(Call::async).requests;
  of(Call::async).bytes_in_use += block.requested();
}

void Stats::allocated(NativeBlock& block) noexcept {
  // Make up a unique address for the trace, in a range that no real pointer can have.
  constexpr Address beyond_any_device = Address{1} << 62;
  block.trace_address = beyond_any_device + ++driver_allocs_;
  if (block.host_bytes > 0) change(PoolKind::unpooled, block.call, {}, host_part(block));
  add(*block.account, block.site, PoolKind::unpooled, block.bytes, 0);
  ++of(block.call).requests;
  of(block.call).bytes_in_use += block.bytes;
  note(TraceSink::Action::allocate, block);
}

void Stats::freed(const NativeBlock& block) noexcept {
  if (block.host_bytes > 0) change(PoolKind::unpooled, block.call, host_part(block), {});
  subtract(*block.account, block.site, PoolKind::unpooled, block.bytes, 0);
  of(block.call).bytes_in_use -= block.bytes;
  note(TraceSink::Action::free, block);
}

void Stats::note(TraceSink::Action action, const NativeBlock& block) noexcept {
  if (trace_ == nullptr) return;
  trace_->note(action, {block.trace_address, block.address, block.bytes, block.site},
               *block.account);
}

void Stats::leaked(SiteId site, size_t bytes) noexcept {
  bytes_leaked_ += bytes;
  if (sites_ != nullptr) sites_->leaked(site, bytes);
}

void Stats::refused(Account& account, SiteId site, size_t bytes, Call call) noexcept {
  if (sites_ != nullptr) sites_->refused(site);
  ++of(call).requests;
  ++account.requests;
  ++refusals_;
  if (trace_ != nullptr) trace_->note(TraceSink::Action::refuse, {.bytes = bytes}, account);
}

void Stats::segment_added(const Segment& segment) noexcept {
  pools_.of(segment.listed_as).segments.add(1);
  ++driver_allocs_;
  segment_changed(segment, {}, segment.split());
}

void Stats::segment_removed(const Segment& segment) noexcept {
  pools_.of(segment.listed_as).segments.subtract(1);
  segment_changed(segment, segment.split(), {});
}

void Stats::segment_changed(const Segment& segment, Split before, Split after) noexcept {
  change(segment.listed_as, segment.call, before, after);
}

void Stats::change(PoolKind kind, Call call, Split before, Split after) noexcept {
  of(call).bytes_spilled.replace(before.host, after.host);
  pools_.of(kind).bytes_reserved += after.device - before.device;
  timeline_.segment_changed(before, after);
}

void Stats::backend_cache_changed(size_t before, size_t after) noexcept {
  change(PoolKind::async, Call::plain, {.device = before}, {.device = after});
}

bool Stats::has_pooled_memory() const noexcept {
  return std::ranges::any_of(pools_, [this](const PoolUsage& pool) {
    return pool.bytes_reserved > 0 && &pool != &pools_.of(PoolKind::unpooled) &&
           &pool != &pools_.of(PoolKind::spill);
  });
}

void Stats::describe_totals(DeviceUsage& usage) const noexcept {
  usage.bytes_in_use = timeline_.bytes_in_use();
  usage.requests = timeline_.allocations() + refusals_;
  usage.refusals = refusals_;
}

void Stats::describe(DeviceUsage& usage, size_t busy, size_t live, std::uint64_t wanted_account) {
  describe_totals(usage);
  usage.bytes_leaked = bytes_leaked_;
  usage.driver_allocs = driver_allocs_;
  usage.pools = pools_;
  if (sites_ != nullptr) sites_->describe(usage.sites, usage.periods);
  usage.timeline = timeline_.samples(Sample::Clock::now());
  usage.accounts = accounts_.describe(wanted_account);
  for (const Account& account : usage.accounts) {
    for (size_t pool = 0; pool < pool_names.size(); ++pool) {
      usage.pools[pool].blocks += account.pools[pool];
    }
  }
  // The fast path doesn't count `cuMemAlloc` apart. Its figures are the totals less the other
  // calls'.
  usage.calls = calls_;
  CallUsage& plain = usage.calls.front();
  plain = {usage.requests, usage.bytes_in_use.now, plain.bytes_spilled};
  for (const CallUsage& other : std::span(usage.calls).subspan(1)) {
    plain.requests -= other.requests;
    plain.bytes_in_use -= other.bytes_in_use;
  }
  // Stranded bytes are the free space in busy segments. Spilled segments are left out, as they lie
  // partly on the host.
  const PoolUsage& spills = usage.pools.of(PoolKind::spill);
  size_t in_blocks = live - spills.blocks.bytes_in_use - spills.blocks.bytes_padding;
  for (const PoolUsage& pool : usage.pools) in_blocks += pool.blocks.bytes_padding;
  usage.bytes_stranded = saturating_sub(busy, spills.bytes_reserved + in_blocks);
}

}  // namespace spillway
