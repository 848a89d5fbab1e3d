// One device's allocator: the heaps of its contexts, under one lock and one ledger.
//
// allocator.cpp serves and frees blocks. ladder.cpp gets new pages, and decides what happens when
// the device is short.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <optional>
#include <string>

#include "pools/accounts.h"
#include "pools/address_table.h"
#include "pools/heap.h"
#include "pools/ledger.h"
#include "pools/spin_lock.h"

namespace spillway {

struct AllocatorOptions {
  size_t device_bytes = 0;
  Pooling pooling = Pooling::adaptive;
  size_t limit = unlimited;
  std::optional<size_t> headroom{};  ///< Automatic if empty.
};

/// How a request that needed more than cached memory ended.
struct Outcome {
  Status status = Status::out_of_memory;
  Address address = 0;
  size_t host_bytes = 0;        ///< Newly placed on the host.
  std::string why_not_spilled;  ///< For a refusal.
};

/// Where an address lies among an allocator's pages.
enum class Placement : std::uint8_t { elsewhere, own_page, shared_page, spilled };

class Allocator {
 public:
  explicit Allocator(const AllocatorOptions& options);

  /// The heap lives as long as the allocator, and so must its sources.
  Heap& add_heap(PageSource& pages, SpillSource& spills);

  /// For a context that has ended: its live blocks count as leaked, and its device pages are
  /// forgotten, since they went with it. The heap can then serve a new context.
  void drop(Heap& heap);

  StreamUsage& open_stream(std::uint64_t id, int thread_id, const std::string& name);
  void close_stream(std::uint64_t id, const std::string& name);

  /// Serves 1 to `sizing::largest_request` bytes from cached memory, or returns 0.
  Address allocate_cached(Heap& heap, StreamUsage& stream, size_t bytes);

  /// Serves a request that `allocate_cached` could not, by whatever it takes.
  Outcome allocate_fresh(Heap& heap, StreamUsage& stream, size_t bytes);

  /// Waits for the block's context, then frees it. Empty if the address is in none of our pages.
  std::optional<Status> free(Address address);

  /// Says what can be allocated without spilling, and holds the pools to it for a while.
  Status quote_free_bytes(Heap& heap, size_t& bytes);

  /// Returns idle pages until `wanted` bytes have gone, and says how many did. Waits for the
  /// device.
  size_t trim(size_t wanted = unlimited);

  /// Only a page of a block's own can be exported. It then goes back when the block is freed, since
  /// an importer must never see a later allocation through the old handle.
  Placement prepare_export(Address address);

  DeviceUsage usage();
  bool invariant();

 private:
  class Ladder;

  // These need the lock.
  void prepare() {
    store_.prepare();
    table_.prepare();
  }
  sizing::Pressure pressure() const noexcept {
    return {ledger_.capacity(), ledger_.reserved().peak, frees_until_quote_ends_ > 0};
  }
  Address hand_out(Block* block, StreamUsage& stream, size_t bytes) noexcept;
  void evict_surplus(Heap& heap, std::list<Page>& leaving) noexcept;
  void evict(Page& page, std::list<Page>& leaving) noexcept;
  Page* page_around(Address address) const noexcept;
  size_t idle_bytes() const noexcept;
  size_t headroom(const Heap& heap, bool about_to_spill = false) const noexcept;

  // These take the lock themselves.
  void give_back(const std::list<Page>& leaving) noexcept;
  Status observe(Heap& heap);

  SpinLock lock_;
  AddressTable table_;
  BlockStore store_;
  std::uint64_t last_id_ = 0;
  unsigned frees_until_quote_ends_ = 0;
  Ledger ledger_;
  Accounts accounts_;
  std::list<Heap> heaps_;
  AllocatorOptions options_;

  /// Held from a look at the ledger until the page is in it, so that no room is given out twice.
  std::mutex growth_;
  std::atomic<unsigned> pages_leaving_{0};  ///< Evicted, but still in the ledger.
  std::atomic<std::uint64_t> pages_left_{0};
};

}  // namespace spillway
