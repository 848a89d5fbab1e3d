#include "pools/accounts.h"

#include <algorithm>

namespace spillway {

StreamUsage& Accounts::open_stream(std::uint64_t id, int thread_id, const std::string& name) {
  StreamUsage& stream = streams_[id];
  stream.id = id;
  stream.thread_id = thread_id;
  stream.name = name;
  stream.ended = false;
  return stream;
}

void Accounts::close_stream(std::uint64_t id, const std::string& name) {
  const auto found = streams_.find(id);
  if (found == streams_.end()) return;
  found->second.ended = true;
  found->second.name = name;
  fold_ended_streams();
}

void Accounts::fold_ended_streams() {
  const auto foldable = [](const auto& entry) {
    return entry.first != 0 && entry.second.ended && entry.second.bytes_in_use.now == 0;
  };
  if (static_cast<size_t>(std::ranges::count_if(streams_, foldable)) <= most_ended_streams) return;

  StreamUsage& folded = open_stream(0, 0, "ended threads");
  folded.ended = true;
  for (const auto& entry : streams_) {
    if (!foldable(entry)) continue;
    folded.requests += entry.second.requests;
    folded.bytes_in_use.peak = std::max(folded.bytes_in_use.peak, entry.second.bytes_in_use.peak);
  }
  std::erase_if(streams_, foldable);
}

void Accounts::allocated(const NativeBlock& block) noexcept {
  add(*block.stream, block.site, PoolKind::unpooled, block.bytes, 0);
  ++driver_allocs_;
  note(Journal::Action::allocate, reinterpret_cast<Address>(&block), block.bytes, *block.stream);
}

void Accounts::freed(const NativeBlock& block) noexcept {
  subtract(*block.stream, block.site, PoolKind::unpooled, block.bytes, 0);
  note(Journal::Action::free, reinterpret_cast<Address>(&block), block.bytes, *block.stream);
}

void Accounts::leaked(SiteId site, size_t bytes) noexcept {
  bytes_leaked_ += bytes;
  if (site != no_site) sites_.leaked(site, bytes);
}

void Accounts::refused(StreamUsage& stream, SiteId site, size_t bytes) noexcept {
  if (site != no_site) sites_.refused(site);
  ++stream.requests;
  ++refusals_;
  note(Journal::Action::refuse, 0, bytes, stream);
}

void Accounts::page_added(const Page& page) noexcept {
  pools_.of(page.listed_as).pages.add(1);
  ++driver_allocs_;
  if (page.kind == PoolKind::dedicated) pooled_bytes_.peak += page.extent.size;
  page_changed(page.listed_as, {}, page.extent);
}

void Accounts::page_removed(const Page& page) noexcept {
  pools_.of(page.listed_as).pages.subtract(1);
  if (page.kind == PoolKind::dedicated) {
    pooled_bytes_.peak =
        std::max(pooled_bytes_.now, left_after(pooled_bytes_.peak, page.extent.size));
  }
  page_changed(page.listed_as, page.extent, {});
}

void Accounts::page_changed(PoolKind kind, const Extent& before, const Extent& after) noexcept {
  pools_.of(kind).bytes_reserved += after.device_bytes() - before.device_bytes();
  timeline_.page_changed(before, after);
}

void Accounts::describe(DeviceUsage& usage) {
  usage.bytes_in_use = timeline_.bytes_in_use();
  usage.bytes_leaked = bytes_leaked_;
  usage.refusals = refusals_;
  usage.driver_allocs = driver_allocs_;
  usage.pools = pools_;
  usage.sites = sites_.describe(timeline_.bytes_in_use().peak);
  usage.timeline = timeline_.samples(Sample::Clock::now());
  usage.streams.reserve(streams_.size());
  for (const auto& [id, stream] : streams_) {
    usage.streams.push_back(stream);
    usage.requests += stream.requests;
    for (size_t pool = 0; pool < pool_names.size(); ++pool) {
      BlockUsage& sum = usage.pools[pool].blocks;
      sum.number_allocs += stream.pools[pool].number_allocs;
      sum.bytes_in_use += stream.pools[pool].bytes_in_use;
      sum.bytes_padding += stream.pools[pool].bytes_padding;
    }
  }
}

}  // namespace spillway
