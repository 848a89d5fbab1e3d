// Who holds what on one device, by stream and by pool.
#pragma once

#include <map>
#include <string>

#include "pools/usage.h"

namespace spillway {

class Accounts {
 public:
  /// Ended streams that hold nothing keep entries of their own up to this many.
  static constexpr size_t most_ended_streams = 64;

  /// Finds or starts a stream's entry. The reference is good until `close_stream`.
  StreamUsage& open_stream(std::uint64_t id, int thread_id, const std::string& name);
  void close_stream(std::uint64_t id, const std::string& name);

  void allocated(const Block& block) noexcept {
    BlockUsage& usage = block.stream->pools.of(block.page->kind);
    ++usage.number_allocs;
    usage.bytes_in_use += block.requested;
    usage.bytes_padding += block.size - block.requested;
    ++block.stream->requests;
    block.stream->bytes_in_use.add(block.requested);
    bytes_in_use_.add(block.requested);
    size_t& largest = pools_.of(block.page->kind).largest_alloc;
    largest = std::max(largest, block.requested);
  }

  void freed(const Block& block) noexcept {
    BlockUsage& usage = block.stream->pools.of(block.page->kind);
    --usage.number_allocs;
    usage.bytes_in_use -= block.requested;
    usage.bytes_padding -= block.size - block.requested;
    block.stream->bytes_in_use.subtract(block.requested);
    bytes_in_use_.subtract(block.requested);
  }

  void leaked(const Block& block) noexcept;
  void refused(StreamUsage& stream) noexcept;
  void page_added(const Page& page) noexcept;
  void page_removed(const Page& page) noexcept;

  const Gauge& bytes_in_use() const noexcept { return bytes_in_use_; }
  void describe(DeviceUsage& usage) const;

 private:
  void fold_ended_streams();

  Gauge bytes_in_use_;
  PerPool<PoolUsage> pools_{};  ///< Their `blocks` are summed from the streams when asked for.
  size_t bytes_leaked_ = 0;
  std::uint64_t refusals_ = 0;
  std::uint64_t driver_allocs_ = 0;
  std::map<std::uint64_t, StreamUsage> streams_;
};

}  // namespace spillway
