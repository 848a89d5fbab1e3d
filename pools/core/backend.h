// The interfaces through which the allocator reaches the driver. A backend is one kind of memory
// that segments come from. Nothing in pools/ includes CUDA: interpose/ implements these interfaces
// with the driver, and tests and replays implement them with models.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pools/base/sizes.h"
#include "pools/core/arena_lock.h"
#include "pools/core/granule_map.h"

namespace spillway {

/// The result of an allocator's or a backend's call. Any value that isn't listed is a `CUresult`
/// from the driver, and reaches the program unchanged.
enum class Status : int {
  ok = 0,
  out_of_memory = 2,
  cannot_wait = -1,    ///< See `DriverContext::wait`.
  no_such_block = -2,  ///< The address is in a segment, but no live block starts there.
  not_ours = -3        ///< The address is in none of Spillway's segments.
};

/// The family of driver calls by which the program has asked for memory.
enum class Call : std::uint8_t { plain, async, physical, managed, array, graph };

inline constexpr std::array call_names{"cuMemAlloc",        "cuMemAllocAsync", "cuMemCreate",
                                       "cuMemAllocManaged", "cuArrayCreate",   "cuGraphLaunch"};
constexpr const char* name_of(Call call) { return call_names.at(static_cast<size_t>(call)); }

/// Identifies the call stack of a request.
using SiteId = std::uint16_t;
inline constexpr SiteId no_site = 0;  ///< No stack was recorded.

/// A range of memory from a backend.
struct Extent {
  Address base = 0;
  size_t size = 0;
  std::uint64_t lifetime = 0;  ///< `DriverContext::lifetime` when it was allocated.
  std::uint64_t serial = 0;    ///< Tells a movable extent from a later one at the same address.
  std::uint8_t tier = 0;       ///< The spill tier that the memory came from, if any.

  /// The memory stays valid after its context is destroyed, as a stream-ordered pool's blocks must.
  bool outlives_context = false;

  Address end() const { return base + size; }
};

/// Identifies a CUDA stream. A stream's work completes in the order in which it was queued, so a
/// block that was freed in a stream can serve the same stream again at once.
struct StreamKey {
  /// The id of the stream's `Account`, or 0 if the program hasn't allocated in the stream.
  std::uint64_t id = 0;

  /// The stream's context, if the stream has an id or is a default stream. Otherwise the stream's
  /// handle.
  Address place = 0;

  bool operator==(const StreamKey&) const = default;
  bool operator<(const StreamKey& other) const {
    return id != other.id ? id < other.id : place < other.place;
  }
};

/// A point in queued GPU work, such as a recorded event.
class Fence {
 public:
  virtual ~Fence() = default;

  /// Both return whether the work before the fence has finished. Only `wait` blocks.
  virtual bool passed() noexcept ARENA_UNLOCKED = 0;
  virtual bool wait() noexcept ARENA_UNLOCKED = 0;

  /// Asks the driver to free a `cuMemAlloc` extent once that work has finished, without blocking.
  /// Returns false if that isn't possible.
  virtual bool release_behind(const Extent& /*extent*/) noexcept ARENA_UNLOCKED { return false; }
};

/// A fence with no work before it.
struct PassedFence final : Fence {
  bool passed() noexcept override { return true; }
  bool wait() noexcept override { return true; }
};

/// The operations on one CUDA context that the allocator needs, other than allocating and freeing.
class DriverContext {
 public:
  virtual ~DriverContext() = default;

  /// Returns a number that increases each time the context is destroyed. The driver may reuse a
  /// destroyed context's handle and addresses, so this number tells the old context from the new.
  virtual std::uint64_t lifetime() const noexcept = 0;

  /// Whether the extent's memory still exists, and hasn't been freed with a destroyed context.
  bool still_owns(const Extent& extent) const noexcept {
    return extent.outlives_context || extent.lifetime == lifetime();
  }

  /// Returns false from the context's destruction until a new context gets its handle. No memory
  /// can be moved meanwhile.
  virtual bool is_live() const noexcept { return true; }

  /// Waits for all queued work that could touch this context's memory. The wait would invalidate a
  /// stream capture, so during a capture this returns `Status::cannot_wait` instead.
  virtual Status wait() ARENA_UNLOCKED = 0;

  /// Allocates and frees one byte, to learn whether this thread may allocate now. A capture may
  /// forbid that, and only the driver knows whether it does.
  virtual Status probe_alloc_allowed() ARENA_UNLOCKED = 0;

  /// Returns a fence behind the work that `wait` would wait for. Returns null if a fence can't be
  /// set now, or if the context of that `lifetime` has been destroyed.
  virtual std::unique_ptr<Fence> fence(std::uint64_t lifetime) noexcept ARENA_UNLOCKED = 0;

  /// Whether the context has no queued work. Even on an idle GPU a new fence takes a moment to
  /// pass, so this polls for up to 100 microseconds.
  bool is_idle(std::uint64_t lifetime) noexcept ARENA_UNLOCKED {
    const std::unique_ptr<Fence> mark = fence(lifetime);
    if (mark == nullptr) return false;
    const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    for (bool late = false; !mark->passed(); late = std::chrono::steady_clock::now() > end) {
      if (late) return false;
    }
    return true;
  }

  /// Sets `bytes` to the device's free memory, as the driver reports it. Without `lifetime` the
  /// context must be current. Any other thread passes the lifetime that it expects, and gets an
  /// error if that context has been destroyed.
  virtual Status free_bytes(size_t& bytes,
                            std::optional<std::uint64_t> lifetime) ARENA_UNLOCKED = 0;
};

/// The properties of a kind of memory that policies may depend on.
struct BackendTraits {
  /// The memory can lie on the host, wholly or in part. The driver counts its device part as used
  /// only once that part has migrated there.
  bool movable = false;
  bool exportable = false;     ///< `cuIpcGetMemHandle` and GPUDirect work on it.
  bool cacheable = false;      ///< An idle segment is worth keeping.
  bool has_own_cache = false;  ///< `Backend::cache` is not null.
  bool release_waits = false;  ///< `release` waits for queued work by itself, as `cuMemFree` does.

  /// How much more than a segment's own size the backend may take from the device for it.
  size_t most_extra = GranuleMap::granule;
};

inline constexpr BackendTraits plain_traits{
    .exportable = true, .cacheable = true, .release_waits = true};
inline constexpr BackendTraits virtual_memory_traits{.cacheable = true};

/// A pool's request to its backend for new segments. The backend provides all of them or none.
struct GrowthPlan {
  size_t bytes() const noexcept {
    size_t sum = 0;
    for (const Extent& extent : extents) sum += extent.size;
    return sum;
  }

  /// The backend fills in each `base` and `lifetime`, unless the pool has picked the addresses.
  std::vector<Extent> extents;

  /// Only for a movable backend, whose plan has one extent: which granules should start on the
  /// device, and which on the host. The backend changes the map if it can't put any on the device.
  std::shared_ptr<GranuleMap> granules;
  Address block = 0;  ///< Where the request's block will start, if that is known.

  /// If not 0, an address range of this size has to be reserved before the pool can grow.
  size_t addresses_needed = 0;

  size_t most_held = unlimited;  ///< The most that a backend's own cache may grow to.

  /// Asks for movable memory that starts wholly on the device, and so is not a spill. It can be
  /// sent to the host later, to make room for something else.
  bool evictable = false;

  Call call = Call::plain;  ///< For `async` the backend must not wait for the program's work.
  SiteId site = no_site;
  std::string why_not;  ///< The spill backend's reason for a refusal.
};

/// The cache of a backend that keeps released segments for reuse until it is trimmed, as a
/// stream-ordered pool does. All contexts of a device share one such cache. Releasing a segment
/// into the cache never waits for the program's work.
class BackendCache {
 public:
  virtual ~BackendCache() = default;

  /// Tries to shrink what the backend holds to `bytes`, and may wait for the GPU. Live blocks can
  /// keep the memory around them from being released.
  virtual void trim_to(size_t bytes) noexcept ARENA_UNLOCKED = 0;

  /// Whether a trim would find no work to wait for.
  virtual bool is_idle() noexcept ARENA_UNLOCKED = 0;

  /// Returns the bytes that the backend holds, in use or not, as of its last call to the driver.
  /// `refresh` asks the driver again.
  virtual size_t held() const noexcept = 0;
  virtual void refresh() noexcept ARENA_UNLOCKED = 0;
};

/// One kind of memory, in one context.
class Backend {
 public:
  explicit Backend(BackendTraits traits) : traits(traits) {}
  virtual ~Backend() = default;

  /// Allocates the plan's extents. It may round each size up to what the extent really takes from
  /// the device.
  virtual Status acquire(GrowthPlan& plan) ARENA_UNLOCKED = 0;

  /// Frees an extent, and may wait for the GPU. It is also called for the extents of a destroyed
  /// context, whose memory the driver may have freed already.
  virtual void release(const Extent& extent) noexcept ARENA_UNLOCKED = 0;

  /// Frees an extent that no work uses, without waiting for the program's other work if the backend
  /// can avoid that. Stream-ordered requests use this, as they must not wait.
  virtual void release_at_once(const Extent& extent) noexcept ARENA_UNLOCKED { release(extent); }

  /// Reserves an address range for a pool that picks its own addresses. The range has no memory
  /// behind it until `acquire` maps some.
  virtual Status reserve_addresses(size_t /*bytes*/, Extent& /*range*/) ARENA_UNLOCKED {
    return Status::out_of_memory;
  }

  virtual BackendCache* cache() noexcept { return nullptr; }

  const BackendTraits traits;
};

/// A run of one segment's granules that is to move between the device and the host.
struct Transfer {
  Extent segment;
  GranuleMap::Run run;
  bool to_host = false;
  size_t bytes_on_first_visit = 0;  ///< See `GranuleMap::bytes_on_first_visit`.

  /// A request is waiting for the move, so it may run even during a capture.
  bool is_urgent = false;

  /// The move only makes the job faster, so it must leave host memory for later spills.
  bool is_optional = false;
};

/// The backend of spilled memory, which the GPU can address while it lies wholly or partly on the
/// host.
class SpillBackend : public Backend {
 public:
  SpillBackend() : Backend({.movable = true}) {}

  /// These return false once it is known that nothing can spill, or that spilled memory can't move.
  /// Neither calls the driver.
  virtual bool may_spill() const noexcept = 0;
  virtual bool can_move() const noexcept = 0;

  /// Returns an upper bound on the whole device's "leftovers": device memory that the driver keeps
  /// for this kind of memory although no page lies in it. `cuMemGetInfo` counts leftovers as used,
  /// but the driver gives them up to any request.
  virtual size_t leftover_bytes() const noexcept { return 0; }

  /// Waits for the prefetches to the device. Returns whether they are all known to have finished.
  virtual bool finish_prefetches() noexcept ARENA_UNLOCKED = 0;

  /// Starts a move, and doesn't wait for it. It fails if the segment has been released meanwhile,
  /// or if the host has no room. Only the `Mover` calls this.
  virtual bool start_move(const Transfer& transfer) noexcept ARENA_UNLOCKED = 0;

  /// Prefetches a run that is on the device already. When a module needs room, the driver evicts
  /// the pages that were prefetched longest ago, and tells nobody. So this sends the run to the
  /// back of that queue, and brings back any of it that has been evicted.
  virtual void renew(const Extent& /*segment*/, GranuleMap::Run /*run*/) noexcept ARENA_UNLOCKED {}

  /// Returns a fence behind all the moves that have been started. If the backend can't set a fence,
  /// it waits for the moves instead, and returns null.
  virtual std::unique_ptr<Fence> fence_moves() noexcept ARENA_UNLOCKED { return nullptr; }
};

/// The backend of the pools whose memory is placed by use. It takes memory from the spill
/// backend, so that the memory can move later, but starts it wholly on the device.
class MovableBackend final : public Backend {
 public:
  explicit MovableBackend(SpillBackend& spill)
      : Backend({.movable = true, .cacheable = true}), spill_(spill) {}

  Status acquire(GrowthPlan& plan) override {
    plan.evictable = true;
    const Status status = spill_.acquire(plan);
    plan.evictable = false;  // The heap must treat the result as an ordinary segment of its pool.
    return status;
  }
  void release(const Extent& extent) noexcept override { spill_.release(extent); }

 private:
  SpillBackend& spill_;
};

/// The stream-ordered pools that the program itself allocates from, on one device.
class ProgramPools {
 public:
  virtual ~ProgramPools() = default;

  /// Whether the program has allocated from any of the pools. Makes no driver call.
  virtual bool in_use() const noexcept = 0;

  /// `held` asks the driver how much the pools hold, in live blocks and in their caches. `trim`
  /// makes the pools release their caches. Neither waits for the GPU.
  virtual size_t held() noexcept ARENA_UNLOCKED = 0;
  virtual void trim() noexcept ARENA_UNLOCKED = 0;
};

/// One context's backends. The last four exist only under the settings that use them.
struct Backends {
  /// Returns the backend for requests that don't require `cuMemAlloc` memory.
  Backend& ordinary() const noexcept { return movable != nullptr ? *movable : plain; }

  DriverContext& context;
  Backend& plain;  ///< `cuMemAlloc`.
  SpillBackend& spill;
  Backend* virtual_memory = nullptr;       ///< For SPILLWAY_POOL=mapped.
  Backend* driver_pool = nullptr;          ///< For SPILLWAY_POOL=async.
  Backend* movable = nullptr;              ///< A `MovableBackend`, for SPILLWAY_PLACEMENT=use.
  Backend* movable_after_spill = nullptr;  ///< The same, for SPILLWAY_PLACEMENT=auto.
};

}  // namespace spillway
