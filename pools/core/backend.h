// The interfaces through which the allocator reaches the driver. Nothing in pools/ knows CUDA.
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

/// Any other value is the driver's own error, and reaches the program unchanged.
enum class Status : int {
  ok = 0,
  out_of_memory = 2,
  cannot_wait = -1,    ///< See `DriverContext::wait`.
  no_such_block = -2,  ///< The address is in one of our segments, but no live block starts there.
  not_ours = -3        ///< The address is in none of our segments.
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
  std::uint64_t lifetime = 0;     ///< `DriverContext::lifetime` when it was allocated.
  std::uint64_t serial = 0;       ///< Tells a movable extent from a later one at the same address.
  std::uint8_t tier = 0;          ///< Which kind of host memory the spill backend used.
  bool outlives_context = false;  ///< As the blocks of a stream-ordered pool must.

  Address end() const { return base + size; }
};

/// Tells one CUDA stream from the others. Work in a stream ends in the order in which it was
/// queued.
struct StreamKey {
  std::uint64_t id = 0;  ///< Its `Account::id`, or 0 if the program hasn't allocated in it.
  Address place = 0;     ///< With an id, its context. Without one, its handle.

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

  /// Has the driver free a plain allocation once that work has finished. False if it can't.
  virtual bool release_behind(const Extent& /*extent*/) noexcept ARENA_UNLOCKED { return false; }
};

struct PassedFence final : Fence {
  bool passed() noexcept override { return true; }
  bool wait() noexcept override { return true; }
};

/// What the allocator asks of one CUDA context, apart from memory.
class DriverContext {
 public:
  virtual ~DriverContext() = default;

  /// Goes up when the context is destroyed. The driver may reuse its handle and addresses.
  virtual std::uint64_t lifetime() const noexcept = 0;
  bool still_owns(const Extent& extent) const noexcept {
    return extent.outlives_context || extent.lifetime == lifetime();
  }

  /// False from the context's end until its handle is used again. Nothing can move meanwhile.
  virtual bool is_live() const noexcept { return true; }

  /// Waits for all queued work that could touch this context's memory. During a stream capture,
  /// which that would invalidate, it returns `cannot_wait` instead.
  virtual Status wait() ARENA_UNLOCKED = 0;

  /// Allocates and frees one byte. Only the driver knows whether a capture forbids this thread to.
  virtual Status probe_alloc_allowed() ARENA_UNLOCKED = 0;

  /// Marks the end of the work that `wait` would wait for. Returns null if that isn't possible now,
  /// or if `lifetime` is over.
  virtual std::unique_ptr<Fence> fence(std::uint64_t lifetime) noexcept ARENA_UNLOCKED = 0;

  /// Whether no work is queued. Even on an idle GPU a new fence takes a moment to pass.
  bool is_idle(std::uint64_t lifetime) noexcept ARENA_UNLOCKED {
    const std::unique_ptr<Fence> mark = fence(lifetime);
    if (mark == nullptr) return false;
    const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    for (bool late = false; !mark->passed(); late = std::chrono::steady_clock::now() > end) {
      if (late) return false;
    }
    return true;
  }

  /// The device's free memory. A thread in which the context may not be current passes the
  /// `lifetime` that it means, and gets an error if that is over.
  virtual Status free_bytes(size_t& bytes,
                            std::optional<std::uint64_t> lifetime) ARENA_UNLOCKED = 0;
};

/// All that a policy may know about a kind of memory.
struct BackendTraits {
  /// It may lie on the host. The driver counts its device part only once that has migrated.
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

/// The segments that a pool asks its backend for: all of them, or none.
struct GrowthPlan {
  size_t bytes() const noexcept {
    size_t sum = 0;
    for (const Extent& extent : extents) sum += extent.size;
    return sum;
  }

  /// The backend fills in each `base` and `lifetime`, unless the pool has picked the addresses.
  std::vector<Extent> extents;

  /// For a movable backend, which gets one extent: where its granules should start. The backend
  /// changes that if it can't put any on the device.
  std::shared_ptr<GranuleMap> granules;
  Address block = 0;             ///< Where the request will start, if the pool has picked that.
  size_t addresses_needed = 0;   ///< A range of this size has to be reserved first.
  size_t most_held = unlimited;  ///< The most that a backend's own cache may grow to.
  bool evictable = false;        ///< For movable memory that starts on the device, and is no spill.
  Call call = Call::plain;       ///< For `async` the backend must not wait for the program's work.
  SiteId site = no_site;
  std::string why_not;  ///< The spill backend's reason for a refusal.
};

/// What a backend holds from the driver, if it keeps released segments for reuse until it is
/// trimmed. A device's contexts share one such cache. Releasing a segment into it never waits.
class BackendCache {
 public:
  virtual ~BackendCache() = default;

  /// May wait for the GPU. How far it gets depends on where the live blocks lie.
  virtual void trim_to(size_t bytes) noexcept ARENA_UNLOCKED = 0;

  /// Whether a trim would find no work to wait for.
  virtual bool is_idle() noexcept ARENA_UNLOCKED = 0;

  /// The bytes held, in use or not, as of the last call to the driver. `refresh` makes such a call.
  virtual size_t held() const noexcept = 0;
  virtual void refresh() noexcept ARENA_UNLOCKED = 0;
};

/// One kind of memory, in one context.
class Backend {
 public:
  explicit Backend(BackendTraits traits) : traits(traits) {}
  virtual ~Backend() = default;

  /// May round each size up to what it costs the device.
  virtual Status acquire(GrowthPlan& plan) ARENA_UNLOCKED = 0;

  /// May wait for the GPU. It also gets the extents of a context that has been destroyed.
  virtual void release(const Extent& extent) noexcept ARENA_UNLOCKED = 0;

  /// For an idle extent, in a request that must not wait for the program's work.
  virtual void release_at_once(const Extent& extent) noexcept ARENA_UNLOCKED { release(extent); }

  /// For a pool that picks its own addresses. They have no memory behind them until `acquire`.
  virtual Status reserve_addresses(size_t /*bytes*/, Extent& /*range*/) ARENA_UNLOCKED {
    return Status::out_of_memory;
  }

  virtual BackendCache* cache() noexcept { return nullptr; }

  const BackendTraits traits;
};

/// One move, as the backend needs to know it.
struct Transfer {
  Extent segment;
  GranuleMap::Run run;
  bool to_host = false;
  size_t bytes_on_first_visit = 0;  ///< See `GranuleMap::bytes_on_first_visit`.
  bool is_urgent = false;  ///< A request is waiting for it, so it runs during a capture too.
};

/// Memory that the GPU can address while it lies on the host, wholly or in part.
class SpillBackend : public Backend {
 public:
  SpillBackend() : Backend({.movable = true}) {}

  /// False once it is known that nothing can spill. Neither of these calls the driver.
  virtual bool may_spill() const noexcept = 0;
  virtual bool can_move() const noexcept = 0;

  /// The most device memory that the driver may be keeping for this kind of memory, on the whole
  /// device, with no page in it. Its free figure counts that as used, though any request gets it.
  virtual size_t leftover_bytes() const noexcept { return 0; }

  /// Waits for what is migrating to the device. Returns whether all of it is known to be there.
  virtual bool finish_prefetches() noexcept ARENA_UNLOCKED = 0;

  /// Starts a move, and doesn't wait for it. It fails if the segment has been released meanwhile,
  /// or if the host has no room. Only the `Mover` calls this.
  virtual bool start_move(const Transfer& transfer) noexcept ARENA_UNLOCKED = 0;

  /// A fence behind all the moves that have been started. If the backend can't set one, it waits
  /// for the moves instead, and returns null.
  virtual std::unique_ptr<Fence> fence_moves() noexcept ARENA_UNLOCKED { return nullptr; }
};

/// For SPILLWAY_PLACEMENT=use: the spill backend's memory, which starts on the device.
class MovableBackend final : public Backend {
 public:
  explicit MovableBackend(SpillBackend& spill)
      : Backend({.movable = true, .cacheable = true}), spill_(spill) {}

  Status acquire(GrowthPlan& plan) override {
    plan.evictable = true;
    const Status status = spill_.acquire(plan);
    plan.evictable = false;  // It is an ordinary segment of its pool.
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

  /// Whether any has been used. It calls no driver.
  virtual bool in_use() const noexcept = 0;

  /// Their live blocks and their caches, by the driver. Neither of these waits for the GPU.
  virtual size_t held() noexcept ARENA_UNLOCKED = 0;
  virtual void trim() noexcept ARENA_UNLOCKED = 0;
};

/// One context's backends. The last three exist only under the settings that use them.
struct Backends {
  /// For requests that have no need of plain memory.
  Backend& ordinary() const noexcept { return movable != nullptr ? *movable : plain; }

  DriverContext& context;
  Backend& plain;  ///< `cuMemAlloc`.
  SpillBackend& spill;
  Backend* virtual_memory = nullptr;
  Backend* driver_pool = nullptr;
  Backend* movable = nullptr;  ///< A `MovableBackend`.
};

}  // namespace spillway
