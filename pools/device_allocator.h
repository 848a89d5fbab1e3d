// One device's allocator, and the hooks' way into pools/. Its calls take the arena's lock and pass
// the work to one of the `Policies`. They are thread-safe, and the caller must not hold that lock.
#pragma once

#include "pools/policy/stream_ordered_request.h"

namespace spillway {

class DeviceAllocator {
 public:
  explicit DeviceAllocator(const AllocatorOptions& options, TraceSink* trace = nullptr,
                           ProgramPools* program_pools = nullptr, UseTracker* uses = nullptr)
      : parts_(options, trace, program_pools, uses) {}

  /// Returns the arena, for the queries in heap/inspect.h.
  Arena& arena() noexcept { return parts_.arena; }

  /// Adds the heap of one context. The heap lives as long as the allocator, and so must its
  /// backends. Without `router`, the heap gets the router that SPILLWAY_POOL selects. With
  /// `for_stand_ins`, it also gets a second heap that uses those backends: see `Heap::stand_ins`.
  Heap& add_heap(const Backends& backends, const Arena::MakeRouter& router = {},
                 const std::optional<Backends>& for_stand_ins = {});

  /// Forgets the memory of a destroyed context, after which the heap can serve a new context.
  /// Stand-ins stay live if their memory outlives the context.
  void drop(Heap& heap);

  Account& open_account(std::uint64_t id, int thread_id, const std::string& name,
                        Address stream_handle = 0);
  void close_account(std::uint64_t id, const std::string& name);

  /// These serve a request from cached memory, and return its address, or 0 if no cached block
  /// fits. The first overload is the fast path, for a request with default options.
  Address allocate_cached(Heap& heap, Account& account, size_t bytes, SiteId site = no_site);
  Address allocate_cached(const Request& request);

  /// Serves a request that the cache couldn't serve: it grows a pool, reclaims memory or spills.
  /// See policy/slow_path.h.
  Outcome allocate_slowly(const Request& request);

  /// Waits for the queued work of the block's context, as `cuMemFree` does, and then frees the
  /// block. Under SPILLWAY_FREE=deferred or during a capture it doesn't wait, and the block becomes
  /// a pending free.
  Status free(Address address);

  /// Frees a block without waiting. Other streams can reuse the block only once the fence has
  /// passed. `stream`, in which the fence was recorded, can reuse it at once if that stream has an
  /// id.
  Status free_behind(Address address, std::unique_ptr<Fence> fence, StreamKey stream = {});

  /// See `sizing::Pressure::exports`.
  void expect_exports(bool are_expected);

  /// Waits for the work behind a heap's deferred frees, and releases their blocks.
  void finish_deferred_frees(Heap& heap);

  /// Sets `bytes` to the free memory that `cuMemGetInfo` should report. `extra` is how much
  /// SPILLWAY_OVERSUBSCRIBE adds to the device's size.
  Status quote_free_bytes(Heap& heap, size_t& bytes, size_t extra = 0);

  /// The same for a thread that may have no current context. Returns false if the device has none.
  bool quote_free_bytes(size_t& bytes, size_t extra);

  /// Asks the driver how much of the device is used outside Spillway's pools. The heap's context
  /// must be current.
  Status observe(Heap& heap);

  /// Releases all idle segments, and returns how many bytes they held. Waits for the GPU.
  size_t trim();

  /// Makes room for a driver call that has run out of memory, such as a module load. It does what
  /// `trim` does, trims the program's stream-ordered pools, and moves movable memory to the host.
  /// Returns how many bytes of the device that has freed.
  size_t make_room();

  /// The device thread calls this once a second. It ends a sample of the timeline, collects pending
  /// frees, releases stale idle segments and promotes spilled memory. It releases memory only after
  /// it has found the GPU idle, so it never waits for work that was queued before that check.
  void sweep(ShouldContinue should_continue);

  /// The device thread calls this ten times a second while `Shortfall::is_placed_by_use`. See
  /// `Residency::place_by_use`.
  void place_by_use(const JobTime& time, bool observe, ShouldContinue should_continue);

  /// How short of memory the device is, in bytes.
  struct Shortfall {
    bool is_placed_by_use = false;  ///< New memory is movable, and some has spilled or may yield.
    size_t spilled = 0;
    size_t room = 0;    ///< Idle segments and an automatic headroom count as room.
    size_t device = 0;  ///< The device's size, or the limit if that is lower.
  };
  Shortfall shortfall();

  /// Waits for the work that is queued on the device. Returns false if that takes too long. It
  /// returns true at once where the driver can't tell, which is before CUDA 12.5.
  bool wait_for_work(std::chrono::seconds longest);

  /// Starts the moves that any planner chooses. See `Residency::follow`.
  void follow(const Planner& planner, ShouldContinue should_continue = always);

  /// Lets the moves that have been planned go on, and returns whether any are unfinished.
  bool advance_moves(ShouldContinue should_continue = always);

  /// The most device memory that the process may hold, or `unlimited`.
  size_t limit() const noexcept { return parts_.budget.device_limit(); }

  /// Changes that limit for new requests. It makes no driver call, and leaves the rest to
  /// `work_towards_limit`.
  void set_limit(size_t bytes);

  /// How the process stands with its limit and its share, in bytes.
  struct LimitState {
    size_t on_device = 0;
    size_t movable = 0;  ///< The part of `on_device` that could go to the host.
    size_t share = unlimited;
    bool is_due = false;      ///< `work_towards_limit` has work to do.
    bool is_settled = false;  ///< Since the last `set_limit`, all that could move has moved.
    bool is_idle_beside_others = false;
  };
  LimitState limit_state();

  /// The device thread calls this while `LimitState::is_due`. Each call releases cached memory, or
  /// moves a part of the excess to the host. It never waits for the program's work.
  void work_towards_limit();

  /// These three serve SPILLWAY_SHARE=on. The device thread calls `review_share` whenever it wakes.
  /// See residency/sharing.h.
  void join(Neighbourhood& neighbourhood);
  ShareFigures share_figures();
  void review_share(size_t framework_cache, ShouldContinue should_continue);

  /// The options that the allocator was made with, but with its current limit.
  AllocatorOptions options() const {
    AllocatorOptions now = parts_.options;
    now.limit = limit();
    return now;
  }

  /// The device thread calls this twice a second. See `Reclaimer::release_unused_cache`.
  void release_cache_if_unused(ShouldContinue should_continue);

  /// If `can_skip_budget` is true, a native request may go straight to the driver, and be passed to
  /// `count` afterwards. If it is false, or if the driver is out of memory, the request goes to one
  /// of the two `allocate` functions, which count it themselves.
  bool can_skip_budget() const noexcept { return parts_.budget.can_skip_budget(); }
  Outcome allocate_native(NativeSource& source, const NativeCall& call);
  Outcome allocate_stream_ordered(StreamOrderedSource& source, const NativeCall& call);

  /// Adds a native block to the statistics and the budget.
  void count(NativeBlock& block);

  /// Removes a native block from both. `leaked` says that it was still live when its context was
  /// destroyed.
  void discount(const NativeBlock& block, bool leaked);

  /// Charges a live block to `site`. This is for the request that has turned on the recording of
  /// stacks, and so was itself served without a site. If the host has no memory for the site's
  /// figures, the block stays without a site.
  void attribute(Address address, SiteId site) noexcept;
  void attribute(NativeBlock& block, SiteId site) noexcept;

  /// Whether the live blocks and a further one of `request` bytes would fit if nothing were pooled.
  /// If so, only the gaps between pooled blocks have made the device short.
  bool is_short_only_by_stranding(size_t request);

  /// Returns all of the device's figures. The account with the id `wanted_account` gets an entry of
  /// its own, even if there are too many accounts to list each.
  DeviceUsage usage(std::uint64_t wanted_account = 0);

  size_t bytes_in_use();

  /// Returns only the totals, without the lists and the pools' figures, so that the lock is held
  /// very briefly.
  DeviceUsage totals();

 private:
  /// Queues a free behind a fence. Returns nothing if that isn't possible, and the free has to wait
  /// after all.
  std::optional<Status> free_deferred(const FreeRequest& request, PendingFrees::Mark before);

  /// Finishes a free whose wait has failed with `why`. During a capture the block becomes a pending
  /// free.
  Status free_after_failed_wait(const FreeRequest& request, Status why);

  Status quote(Heap& heap, std::optional<std::uint64_t> lifetime, size_t& bytes,
               size_t extra) ARENA_LOCKED;

  Policies parts_;
  bool is_limit_settled_ ARENA_GUARDED = true;
};

}  // namespace spillway
