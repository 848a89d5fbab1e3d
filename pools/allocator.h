// One device's allocator: the heaps of its contexts, under one lock and one ledger.
//
// allocator.cpp serves blocks and returns pages. ladder.cpp gets new pages, and decides what
// happens when the device is short. freeing.cpp frees, and locating.cpp answers for an address.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "pools/accounts.h"
#include "pools/address_table.h"
#include "pools/heap.h"
#include "pools/ledger.h"
#include "pools/request.h"
#include "pools/spin_lock.h"

namespace spillway {

struct AllocatorOptions {
  size_t device_bytes = 0;
  Pooling pooling = Pooling::adaptive;
  size_t limit = unlimited;
  std::optional<size_t> headroom{};  ///< Automatic if empty.
};

/// Where an address lies among an allocator's pages.
struct Location {
  Extent page;
  PageSource* source = nullptr;
  bool spilled = false;
  bool shared = false;  ///< Whether the page may hold other blocks.

  // The block that the program holds there. All zero if it holds none.
  Address base = 0;
  size_t size = 0;  ///< As requested.
  std::uint64_t id = 0;
  bool synchronous = false;
};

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
  Outcome allocate_fresh(Heap& heap, StreamUsage& stream, size_t bytes, const Terms& terms = {});

  /// Waits for the block's context, then frees it. Empty if the address is in none of our pages.
  /// If the source can't wait, the block stays bound until a later wait has finished.
  std::optional<Status> free(Address address);

  /// Frees a block without waiting. It stays bound until the fence has passed.
  Status free_behind(Address address, std::unique_ptr<Fence> fence);

  /// Says what can be allocated without spilling, and holds the pools to it for a while.
  Status quote_free_bytes(Heap& heap, size_t& bytes);

  /// Returns all idle pages, and says how many bytes they held. Waits for the device, and for bound
  /// blocks.
  size_t trim();

  /// Empty if the address is in none of our pages.
  std::optional<Location> locate(Address address);

  /// Whether the block may be exported under its page's handle. An importer must never meet a later
  /// allocation under that handle, so a shared page's goes out once, and any other page goes back
  /// when its block is freed.
  bool claim_page_handle(const Location& location);

  /// The source keeps this flag for a whole page, so a block's own page is then not used again.
  void set_synchronous(const Location& location, bool synchronous);

  void count(const NativeBlock& block);
  void discount(const NativeBlock& block, bool leaked);

  /// True only in a signal handler that has interrupted one of these calls.
  bool is_locked_by_this_thread() const noexcept { return lock_.held_by_this_thread(); }

  DeviceUsage usage();
  bool invariant();

 private:
  class Ladder;

  /// A bound block. Without a fence, it takes a wait for its heap that began after it was bound.
  struct Binding {
    Address address = 0;
    std::uint64_t id = 0;
    Heap* heap = nullptr;
    std::uint64_t number = 0;
    std::unique_ptr<Fence> fence;
  };

  // These need the lock.
  void prepare() {
    store_.prepare();
    table_.prepare();
  }
  sizing::Pressure pressure() const noexcept {
    return {ledger_.capacity(), ledger_.reserved().peak, frees_until_quote_ends_ > 0};
  }
  Address hand_out(Block* block, StreamUsage& stream, size_t bytes) noexcept;
  void let_go(const Block& block) noexcept;
  void bind(Block& block, Binding& binding) noexcept;
  void release(Block& block) noexcept;
  void evict_with(Block& block, std::list<Page>& leaving) noexcept;
  void evict_surplus(Heap& heap, std::list<Page>& leaving) noexcept;
  void evict(Page& page, std::list<Page>& leaving) noexcept;
  Page* page_around(Address address) const noexcept;
  const Block* held_block_around(const Page& page, Address address) const noexcept;
  Block* still_there(Address address, std::uint64_t id) const noexcept;
  size_t idle_bytes() const noexcept;
  size_t headroom(const Heap& heap, bool about_to_spill = false) const noexcept;

  // These take the lock themselves.
  void give_back(const std::list<Page>& leaving);
  void strike_off(const Page& page);
  Status observe(Heap& heap);

  /// Stops once `wanted` bytes have gone and what is left is worth caching. Says how many did.
  size_t return_idle_pages(size_t wanted);

  /// Releases the bound blocks that are known to be safe, and never waits.
  void collect(const Heap* waited_for = nullptr, std::uint64_t bindings_before = 0);

  /// These say whether any binding ended.
  bool wait_for_bindings();
  template <class IsOver>
  bool unbind(IsOver is_over);

  SpinLock lock_;
  AddressTable table_;
  BlockStore store_;
  std::uint64_t last_id_ = 0;
  unsigned frees_until_quote_ends_ = 0;
  std::optional<size_t> spilled_after_refusal_;
  std::list<Binding> bindings_;
  std::uint64_t bindings_made_ = 0;
  Ledger ledger_;
  Accounts accounts_;
  std::list<Heap> heaps_;
  AllocatorOptions options_;

  /// Held from a look at the ledger until the page is in it, so that no room is given out twice.
  std::mutex growth_;
  std::mutex settling_;  ///< Held while the bindings are out of their list, to be looked at.
  std::atomic<unsigned> pages_leaving_{0};  ///< Evicted, but still in the ledger.
  std::atomic<std::uint64_t> pages_left_{0};
};

}  // namespace spillway
