// One device's allocator: the heaps of its contexts, under one lock and one ledger.
//
//   allocator.cpp    serves blocks from the cache, and gives the figures
//   ladder.h         gets new pages, and decides what happens when the device is short
//   headroom.cpp     serves the requests that only fit by using the headroom
//   room.cpp         finds how much room the device has
//   freeing.cpp      frees
//   unbinding.cpp    ends bindings
//   returning.cpp    gives pages back
//   coming_back.cpp  moves spilled pages
//   reservoir.cpp    keeps up with a source's own pool
//   locating.cpp     answers for an address
//   page_map.cpp     draws the pages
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
#include "pools/page_map.h"
#include "pools/request.h"
#include "pools/spin_lock.h"

namespace spillway {

/// The values of SPILLWAY_FREE.
enum class Freeing : std::uint8_t { sync, deferred };

struct AllocatorOptions {
  size_t device_bytes = 0;
  Pooling pooling = Pooling::adaptive;
  size_t limit = unlimited;
  std::optional<size_t> headroom;  ///< Automatic if empty.
  Freeing freeing = Freeing::sync;
  size_t initial_size = 0;
  std::optional<size_t> release_threshold;  ///< Automatic if empty.
  Journal* journal = nullptr;
};

/// Where an address lies among an allocator's pages.
struct Location {
  Extent page;
  PageSource* source = nullptr;
  PoolKind kind{};
  bool shared = false;  ///< Whether the page may hold other blocks.
  bool evictable = false;

  // The block that the program holds there. All zero if it holds none.
  Address base = 0;
  size_t size = 0;  ///< As requested.
  std::uint64_t id = 0;
  bool synchronous = false;

  /// Evictable pages too, which are of the same kind of memory.
  bool is_spilled() const noexcept { return kind == PoolKind::spill; }

  /// To the source, such memory belongs to a device and to no context.
  bool is_async_or_mapped() const noexcept {
    return kind == PoolKind::async || kind == PoolKind::mapped;
  }
};

class Allocator {
 public:
  explicit Allocator(const AllocatorOptions& options);

  /// The heap lives as long as the allocator, and so must its sources.
  Heap& add_heap(const Sources& sources);

  /// For a context that has ended: its live blocks count as leaked, and its device pages are
  /// forgotten, since they went with it. The heap can then serve a new context.
  void drop(Heap& heap);

  StreamUsage& open_stream(std::uint64_t id, int thread_id, const std::string& name);
  void close_stream(std::uint64_t id, const std::string& name);

  /// Serves 1 to `sizing::largest_request` bytes from cached memory, or returns 0.
  Address allocate_cached(Heap& heap, StreamUsage& stream, size_t bytes, SiteId site = no_site);
  Address allocate_cached(Heap& heap, StreamUsage& stream, size_t bytes, const Terms& terms);

  /// Serves a request that `allocate_cached` could not, by whatever it takes.
  Outcome allocate_fresh(Heap& heap, StreamUsage& stream, size_t bytes, const Terms& terms = {});

  /// Waits for the block's context, then frees it, or else binds it to a fence if frees are
  /// deferred. If the source can do neither, the block stays bound until a later wait has finished.
  Status free(Address address);

  /// Frees a block without waiting. It stays bound until the fence has passed.
  Status free_behind(Address address, std::unique_ptr<Fence> fence);

  /// Makes the waits that a heap's deferred frees have skipped. Says whether there were any.
  bool finish_deferred_frees(Heap& heap);

  /// Says what can be allocated without spilling, and holds the pools to it for a while.
  Status quote_free_bytes(Heap& heap, size_t& bytes);

  /// Returns all idle pages, and says how many bytes they held. Waits for the device, and for bound
  /// blocks.
  size_t trim();

  /// The same for a call that has run out of memory. What has come back from the host leaves too.
  size_t make_room();

  /// Ends a sample of the timeline, ages the idle pages by one step, returns those that should go
  /// if their context is quiet, and brings back what fits. It stops when `go_on` says so. Never
  /// waits for work that was queued before it looked.
  void sweep(bool (*go_on)());

  /// Returns the whole cache if the program has freed most of what it held and has made no request
  /// since the last two of these calls. It stops and waits as `sweep` does.
  void return_cache_if_unused(bool (*go_on)());

  /// Whether the live blocks and one of `request` bytes would fit if nothing were pooled.
  bool is_short_only_by_stranding(size_t request);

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

  /// Asks the source what is free, and so learns what others use.
  Status look_at_device(Heap& heap);

  DeviceUsage usage();
  std::vector<PageUse> map_pages();
  bool invariant();

 private:
  class Ladder;

  /// A free that has begun.
  struct Claim {
    Ticket ticket;
    Heap& heap;
    std::uint64_t bindings_before;
  };

  /// What a request is about to add.
  struct Growth {
    size_t page = 0;
    size_t request = 0;
  };

  // These need the lock.
  void prepare(SiteId site) {
    store_.prepare();
    table_.prepare();
    accounts_.prepare(site);
  }
  sizing::Pressure pressure() const noexcept {
    return ledger_.pressure(frees_until_quote_ends_ > 0);
  }
  void enter(const Page& page) noexcept;
  void change(PoolKind kind, const Extent& before, const Extent& after) noexcept;
  size_t idle_bytes() const noexcept {
    return occupancy_.idle + reservoir_.spare - reservoir_.stuck;
  }
  size_t reserve_budget(size_t request = 0) const noexcept {
    const Gauge& live = accounts_.pooled_bytes();
    return sizing::reserve_budget(std::max(live.peak, live.now + request), occupancy_.busy.peak);
  }
  Address hand_out(Block* block, StreamUsage& stream, SiteId site, size_t bytes) noexcept;
  Status not_held(Address address) const noexcept;
  void let_go(const Block& block) noexcept;
  void bind(Block& block, Binding& binding) noexcept;
  void evict_with(Block& block, std::list<Page>& leaving) noexcept;
  void evict(Page& page, std::list<Page>& leaving) noexcept;
  Page* page_around(Address address) const noexcept;
  const Block* held_block_around(const Page& page, Address address) const noexcept;
  Block* held_block_at(const Location& location) const noexcept;
  size_t headroom(const Heap& heap, bool about_to_spill = false) const noexcept;

  /// An automatic headroom holds no request back until something has spilled.
  bool may_use_headroom() const noexcept {
    return !options_.headroom && ledger_.spilled().now == 0;
  }

  /// By bytes alone, so the gaps that the driver leaves may still make it fail.
  bool would_fit_unpooled(size_t request) const noexcept;
  void follow_packing() noexcept;
  void lower_refusal_mark() noexcept;

  /// The idle page that should go back next, if any should.
  Page* surplus_page(Heap& heap, Growth growth) const noexcept;
  Page* surplus_page_while_spilled(Heap& heap) const noexcept;

  /// Whether spilled memory could come back, were the idle pages gone.
  bool may_come_back(const Heap& heap) const noexcept;

  /// How many of the idle bytes should go to make room for that.
  size_t wanted_for_coming_back(const Heap& heap) const noexcept;

  void hold_off_coming_back(unsigned sweeps) noexcept;

  void follow_reservoir(const Heap& heap) noexcept;
  size_t reservoir_surplus(const Heap& heap) const noexcept;

  // These take the lock themselves.
  Status free_after_wait(const Claim& claim);
  Status free_deferred(const Claim& claim, Extent page);
  Status free_unwaited(const Claim& claim, Status status);
  void give_back(const std::list<Page>& leaving);
  void strike_off(const Page& page);

  /// `page` is for a look from outside the context's own calls. Needs `growth_`.
  Status observe(Heap& heap, const Extent* page = nullptr);

  /// Moves spilled pages to the device, as far as there is room. Never waits for the program's
  /// work.
  void bring_back();

  /// Undoes that for at least `wanted` bytes if it can, and says for how many. Needs `growth_`.
  size_t send_back(size_t wanted);
  bool move(Heap& heap, const Extent& before, size_t host_bytes);

  /// Says how many bytes went. Treated as a wait for the device, like returning a page.
  size_t trim_reservoir(Heap& heap, size_t wanted);
  void trim_reservoir_if_quiet(Heap& heap, size_t wanted);
  void sweep_reservoir(Heap& heap);

  /// Visits without the lock, so that `visit` may call the heap's sources.
  template <class Visit>
  void for_each_heap(Visit visit) {
    std::unique_lock locked(lock_);
    for (Heap& heap : heaps_) {
      locked.unlock();
      visit(heap);
      locked.lock();
    }
  }

  /// Stops once `wanted` bytes have gone and what is left is worth caching. Says how many did.
  size_t return_idle_pages(size_t wanted);

  /// For the moment after the heap's work has been seen to end, when returning a page costs no
  /// wait.
  void return_surplus(Heap& heap);

  /// For any other time. Says whether a page went back.
  bool return_one_if_quiet(Heap& heap, Growth growth);

  /// Releases the bound blocks that are known to be safe, and never waits.
  void collect(const Heap* waited_for = nullptr, std::uint64_t bindings_before = 0);

  /// The same for a heap's deferred frees. Says whether the last of them has just ended.
  bool collect_deferred(Heap& heap);

  /// Sets a fence for blocks that are waiting for a free that may never come.
  void collect_if_quiet(Heap& heap);

  /// These say whether any binding ended.
  bool wait_for_bindings();
  template <class Pick>
  bool unbind(Bindings& bound, Pick pick);

  SpinLock lock_;
  AddressTable table_;  ///< The blocks that the program holds.
  BlockStore store_;
  std::uint64_t last_id_ = 0;
  unsigned frees_until_quote_ends_ = 0;
  Bindings bindings_;  ///< Those of deferred frees are with their heaps.
  std::uint64_t bindings_made_ = 0;
  Occupancy occupancy_;
  Ledger ledger_;
  AllocatorOptions options_;
  std::list<Heap> heaps_;
  std::optional<size_t> spilled_after_refusal_;  ///< The mark of `sizing::refusal_is_due`.
  const Heap* initial_heap_ = nullptr;  ///< The one that has had its chance of the initial page.
  size_t kept_ = 0;  ///< The initial size of an async or mapped pool, until the device is short.

  struct {
    size_t drawn = 0;
    size_t spare = 0;  ///< What it holds beyond that.
    size_t stuck = 0;  ///< The part of that which the last trim couldn't get.
    size_t spare_at_short_trim = 0;
    size_t least_spare = 0;         ///< Since the sweep `since`.
    size_t least_spare_before = 0;  ///< In as many sweeps before that one.
    std::uint64_t since = 0;
  } reservoir_;

  struct {
    size_t now = 0;  ///< In live pages.
    size_t brought = 0;
    size_t sent = 0;
    unsigned times_sent = 0;
    std::uint64_t next_sweep = 0;  ///< Nothing comes back before it.
  } coming_back_;

  struct {
    std::uint64_t id_at_last_look = 0;
    unsigned looks_without_a_request = 0;
    std::uint64_t id_when_abandoned = 0;  ///< While this is `last_id_`, no idle page is kept.
  } cache_use_;

  /// Held from a look at the ledger until the page is in it, so that no room is given out twice.
  std::mutex growth_;
  std::mutex settling_;  ///< Held while the bindings are out of their list, to be looked at.
  std::atomic<unsigned> pages_leaving_{0};  ///< Evicted, but still in the ledger.
  std::atomic<std::uint64_t> pages_left_{0};
  size_t bytes_leaving_ = 0;
  Accounts accounts_;
};

// Every free asks this.
inline Page* Allocator::surplus_page(Heap& heap, Growth growth) const noexcept {
  if (Page* page = heap.next_to_go()) {
    const size_t idle = occupancy_.idle - occupancy_.initial_idle;
    const size_t budget = reserve_budget(growth.request);
    const bool too_old =
        occupancy_.sweeps - page->idle_since >= sizing::sweeps_that_outdate_a_page ||
        cache_use_.id_when_abandoned == last_id_;
    const bool too_much = options_.release_threshold
                              ? idle > *options_.release_threshold
                              : too_old || occupancy_.busy.now + idle + growth.page > budget;
    if (!page->cached || (too_much && occupancy_.busy.now + idle > kept_)) return page;
  }
  return ledger_.spilled().now == 0 ? nullptr : surplus_page_while_spilled(heap);
}

}  // namespace spillway
