// One device's allocator. Each call takes the arena's lock and passes the work to a policy.
#pragma once

#include "pools/policy/stream_ordered_request.h"

namespace spillway {

class DeviceAllocator {
 public:
  explicit DeviceAllocator(const AllocatorOptions& options, TraceSink* trace = nullptr,
                           ProgramPools* program_pools = nullptr, UseTracker* uses = nullptr)
      : parts_(options, trace, program_pools, uses) {}

  /// For the questions of heap/inspect.h.
  Arena& arena() noexcept { return parts_.arena; }

  /// The heap lives as long as the allocator, and so must its backends. Without `router` it gets
  /// that of SPILLWAY_POOL. With `for_stand_ins` it gets `Heap::stand_ins`.
  Heap& add_heap(const Backends& backends, const Arena::MakeRouter& router = {},
                 const std::optional<Backends>& for_stand_ins = {});

  /// For a context that has been destroyed. The heap can then serve a new one. Stand-ins stay,
  /// where their memory outlives the context.
  void drop(Heap& heap);

  Account& open_account(std::uint64_t id, int thread_id, const std::string& name,
                        Address stream_handle = 0);
  void close_account(std::uint64_t id, const std::string& name);

  /// These serve a request from cached memory, or return 0. The first is for one without options.
  Address allocate_cached(Heap& heap, Account& account, size_t bytes, SiteId site = no_site);
  Address allocate_cached(const Request& request);

  Outcome allocate_slowly(const Request& request);

  /// Waits for the block's context and then frees it, unless frees are deferred or a capture runs.
  Status free(Address address);

  /// Frees a block without waiting. It is reused only once the fence has passed, or by the stream
  /// that the fence is in, if that has an id.
  Status free_behind(Address address, std::unique_ptr<Fence> fence, StreamKey stream = {});

  /// See `sizing::Pressure::exports`.
  void expect_exports(bool are_expected);

  /// Makes the waits that a heap's deferred frees have skipped.
  void finish_deferred_frees(Heap& heap);

  /// Answers `cuMemGetInfo`, for a device that the program takes to be larger by `extra`.
  Status quote_free_bytes(Heap& heap, size_t& bytes, size_t extra = 0);

  /// Learns from the driver what others use. The heap's context must be current.
  Status observe(Heap& heap);

  /// Releases all idle segments, and returns how many bytes they held. Waits for the GPU.
  size_t trim();

  /// The same for another call that has run out of memory. It also demotes movable memory, and
  /// trims the program's own pools.
  size_t make_room();

  /// For once a second: ends a sample of the timeline, ages idle segments, releases and promotes.
  /// It never waits for work that was queued before it looked.
  void sweep(ShouldContinue should_continue);

  /// See `Residency::place_by_use`.
  void place_by_use(bool observe, ShouldContinue should_continue);

  /// Starts the moves that any planner chooses. See `Residency::follow`.
  void follow(const Planner& planner, ShouldContinue should_continue = always);

  /// Lets the moves that have been planned go on, and returns whether any are unfinished.
  bool advance_moves(ShouldContinue should_continue = always);

  /// The most device memory that the process may hold, or `unlimited`.
  size_t limit() const noexcept { return parts_.budget.device_limit(); }

  /// Changes that limit. To meet a lower one it releases cached memory, which waits for the GPU,
  /// and then demotes movable memory. Returns how many bytes the process still holds beyond the
  /// limit.
  size_t set_limit(size_t bytes);

  /// The options that the allocator was made with, but with its current limit.
  AllocatorOptions options() const {
    AllocatorOptions now = parts_.options;
    now.limit = limit();
    return now;
  }

  /// For twice a second. See `Reclaimer::release_unused_cache`.
  void release_cache_if_unused(ShouldContinue should_continue);

  /// If this is true, a native request may go straight to the driver and be counted afterwards. If
  /// it isn't, or the driver has refused, it goes to one of the next two.
  bool can_skip_budget() const noexcept { return parts_.budget.can_skip_budget(); }
  Outcome allocate_native(NativeSource& source, const NativeCall& call);
  Outcome allocate_stream_ordered(StreamOrderedSource& source, const NativeCall& call);

  void count(NativeBlock& block);
  void discount(const NativeBlock& block, bool leaked);

  /// For the request that has made stacks start, and so was served without a site. If the host has
  /// no memory for the site's figures, the block stays without one.
  void attribute(Address address, SiteId site) noexcept;
  void attribute(NativeBlock& block, SiteId site) noexcept;

  /// Whether the live blocks and one of `request` bytes would fit if nothing were pooled.
  bool is_short_only_by_stranding(size_t request);

  /// `wanted_account` is listed however many streams there are.
  DeviceUsage usage(std::uint64_t wanted_account = 0);

  size_t bytes_in_use();

  /// Without its lists and pools, so that it holds up no request.
  DeviceUsage totals();

 private:
  /// Empty if the free has to wait after all.
  std::optional<Status> free_deferred(const FreeRequest& request, PendingFrees::Mark before);
  Status free_unwaited(const FreeRequest& request, Status why);

  Policies parts_;
};

}  // namespace spillway
