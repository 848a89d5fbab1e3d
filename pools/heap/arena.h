// The arena holds one device's heaps and statistics under one lock. An allocation from the cache
// needs nothing else. The policies run under this lock too, and release it around driver calls.
#pragma once

#include <functional>

#include "pools/base/scope_exit.h"
#include "pools/base/spin_lock.h"
#include "pools/heap/heap.h"
#include "pools/heap/segment_map.h"
#include "pools/stats/stats.h"

namespace spillway {

struct Request {
  Heap& heap;
  Account& account;
  size_t bytes;  ///< From 1 to `sizing::largest_request`.
  AllocOptions options;
};

/// A free whose heap has been found. The free waits for the GPU without the lock, so the block is
/// looked up again under the lock afterwards.
struct FreeRequest {
  Heap* heap = nullptr;
  Address address = 0;
  std::uint64_t lifetime = 0;  ///< The heap's lifetime when the free began.
};

class Arena {
 public:
  class SCOPED_CAPABILITY Lock : std::lock_guard<SpinLock> {
   public:
    explicit Lock(Arena& arena) ACQUIRE(arena_lock) : lock_guard(arena.lock_) {}
    ~Lock() RELEASE() = default;
  };

  explicit Arena(TraceSink* trace = nullptr) : stats(trace) {}

  /// Runs `call` with the lock released, and returns its result. Every driver call is made this
  /// way. Other threads may have changed any of the arena's state by the time it returns.
  auto unlocked(auto call) ARENA_LOCKED {
    lock_.unlock();
    const ScopeExit relock([this] { lock_.lock(); });
    return call();
  }

  /// Sleeps briefly with the lock released. A thread that waits for other threads' progress calls
  /// this in a loop.
  void nap() ARENA_LOCKED {
    unlocked([] { std::this_thread::sleep_for(std::chrono::microseconds(50)); });
  }

  /// Returns the ordinary heap of a context that hasn't been destroyed, or null. Each such heap
  /// comes after its context's heap of stand-ins.
  Heap* live_heap() noexcept ARENA_LOCKED {
    for (auto heap = heaps.rbegin(); heap != heaps.rend(); ++heap) {
      if (heap->backends.context.is_live()) return &*heap;
    }
    return nullptr;
  }

  /// Lets a signal handler find out whether it has interrupted the allocator, and so must not take
  /// the lock.
  bool is_locked_by_this_thread() const noexcept { return lock_.held_by_this_thread(); }
  void yield_to_waiters() const ARENA_UNLOCKED { lock_.yield_to_waiters(); }

  using MakeRouter = std::function<std::unique_ptr<Router>(BlockStore&)>;
  Heap& add_heap(const Backends& backends, const MakeRouter& make_router) ARENA_LOCKED {
    Heap& heap = heaps.emplace_back(backends, store, occupancy, make_router(store));
    heap.older = newest_heap_;
    newest_heap_ = &heap;
    return heap;
  }

  /// Serves a request with the block that `take()` finds in the heap's pools. Returns the block's
  /// address, or 0 if `take()` finds none.
  Address allocate(Heap& heap, Account& account, size_t bytes, SiteId site,
                   auto take) ARENA_LOCKED {
    prepare(heap, site);
    Block* block = take();
    if (block == nullptr) return 0;
    heap.occupy(*block);
    return hand_out(heap, *block, account, bytes, site);
  }

  /// `prepare` and `hand_out` are the two halves of `allocate`, for a caller whose block already
  /// counts as occupied. `prepare` allocates the host memory that the records need, so that
  /// `hand_out` can't throw.
  void prepare(Heap& heap, SiteId site) ARENA_LOCKED {
    store.prepare();
    heap.blocks.prepare();
    stats.prepare(site);
  }

  Address hand_out(Heap& heap, Block& block, Account& account, size_t bytes,
                   SiteId site) noexcept ARENA_LOCKED {
    block.state = Block::State::live;
    block.synchronous = block.stream_ordered = false;
    block.id = ++allocations;
    block.padding = static_cast<std::uint32_t>(block.size - bytes);
    block.account = &account;
    block.site = site;
    heap.blocks.insert(block);
    occupancy.live.add(bytes);
    occupancy.footprints += sizing::footprint(bytes);
    stats.allocated(block);
    return block.address;
  }

  /// Finds the heap of the live block at `address`, and fills in `request`. Returns `no_such_block`
  /// or `not_ours` if there is no such block. In the common case it takes no lock.
  Status begin_free(Address address, FreeRequest& request) ARENA_UNLOCKED {
    for (Heap* heap = newest_heap_; heap != nullptr; heap = heap->older) {
      request = {heap, address, heap->lifetime};
      if (heap->blocks.probably_holds(address)) return Status::ok;
    }
    return segments.may_contain(address) ? begin_free_locked(address, request) : Status::not_ours;
  }

  /// Takes a block back from the program. The caller must then release the block, or mark it as
  /// pending. Returns null if the block's context has been destroyed or another thread has freed
  /// the block: see `why_gone`.
  Block* take_back(const FreeRequest& request) noexcept ARENA_LOCKED {
    Heap& heap = *request.heap;
    Block* block = heap.lifetime == request.lifetime ? heap.blocks.take(request.address) : nullptr;
    if (block == nullptr) return nullptr;
    occupancy.live.subtract(block->requested());
    occupancy.footprints -= sizing::footprint(block->requested());
    stats.freed(*block);
    if (pressure.quoted && occupancy.live.now < pressure.capacity / 2) {
      pressure.quoted = --frees_until_quote_ends_ > 0;
    }
    return block;
  }

  /// Returns the status of a free for which `take_back` has found no block. The free succeeds if
  /// the block was destroyed with its context. An address inside a segment must not give
  /// `not_ours`: the hook would pass it to the driver, which would free the segment if that is its
  /// base.
  Status why_gone(const FreeRequest& request) const noexcept ARENA_LOCKED {
    if (request.heap->lifetime != request.lifetime) return Status::ok;
    return segments.find(request.address) != nullptr ? Status::no_such_block : Status::not_ours;
  }

  /// Records that the program has called `cuMemGetInfo`, and may now allocate all the free memory.
  /// For a while the pools then take as little as they can beyond each request.
  void start_quote() noexcept ARENA_LOCKED {
    pressure.quoted = true;
    frees_until_quote_ends_ = sizing::frees_that_end_a_quote;
  }

  /// Heaps are never removed, so a loop over them may release the lock.
  std::list<Heap> heaps ARENA_GUARDED;
  SegmentMap segments;
  BlockStore store ARENA_GUARDED;
  Occupancy occupancy ARENA_GUARDED;
  sizing::Pressure pressure ARENA_GUARDED;      ///< `Budget` keeps it up to date.
  std::uint64_t allocations ARENA_GUARDED = 0;  ///< Blocks handed out so far.
  Stats stats ARENA_GUARDED;

 private:
  [[gnu::noinline]] Status begin_free_locked(Address address, FreeRequest& request) ARENA_UNLOCKED {
    const Lock locked(*this);
    const Segment* segment = segments.find(address);
    if (segment == nullptr) return Status::not_ours;
    request = {segment->heap, address, segment->heap->lifetime};
    return segment->heap->blocks.find(address) != nullptr ? Status::ok : Status::no_such_block;
  }

  SpinLock lock_;
  unsigned frees_until_quote_ends_ ARENA_GUARDED = 0;
  std::atomic<Heap*> newest_heap_{nullptr};
};

}  // namespace spillway
