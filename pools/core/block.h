// The allocator's records of device memory, which are kept on the host. A segment is one allocation
// from a backend. A block is a range of a segment that is free or serves one request.
#pragma once

#include <array>
#include <cstdint>
#include <list>

#include "pools/core/backend.h"

namespace spillway {

/// The name under which a report lists a pool. No policy depends on it.
enum class PoolKind : std::uint8_t {
  small,
  adaptive,
  exclusive,
  persistent,
  dedicated,
  async,
  spill,
  unpooled,
  mapped
};

inline constexpr std::array pool_names{"small", "adaptive", "exclusive", "persistent", "dedicated",
                                       "async", "spill",    "unpooled",  "mapped"};

/// One `T` for each kind of pool.
template <class T>
struct PerPool : std::array<T, pool_names.size()> {
  T& of(PoolKind kind) { return (*this)[static_cast<size_t>(kind)]; }
  const T& of(PoolKind kind) const { return (*this)[static_cast<size_t>(kind)]; }
};

class Heap;
class Pool;
struct Block;
struct Account;

/// Memory from a backend, which holds one block or several.
struct Segment {
  Split split() const noexcept {
    const size_t on_host = granules != nullptr ? granules->host_bytes() : 0;
    return {extent.size - on_host, on_host};
  }
  size_t device_bytes() const noexcept { return split().device; }

  Extent extent;
  std::shared_ptr<GranuleMap> granules;  ///< Null unless the segment is movable.
  Heap* heap = nullptr;
  Pool* pool = nullptr;
  PoolKind listed_as = PoolKind::small;
  Call call = Call::plain;       ///< The call of the request that the segment was made for.
  bool cached = true;            ///< Whether to keep it for reuse once it has no block in use.
  bool evictable = false;        ///< See `GrowthPlan::evictable`.
  bool handle_exported = false;  ///< Its IPC handle has been given out for one of its blocks.
  Block* first = nullptr;        ///< The lowest block that starts in it.

  /// The adjacent segment above this one. Set only in a pool whose blocks can span segments.
  Segment* next = nullptr;

  size_t blocks_in_use = 0;  ///< Live and pending blocks. The segment is idle if this is 0.

  /// The value of `Occupancy::sweeps` when the segment last became idle.
  std::uint64_t idle_since = 0;

  std::list<Segment>::iterator place;  ///< Its position in one of its heap's lists.
};

/// A block's record fills exactly one cache line. With very many blocks, every line that a request
/// touches is a cache miss.
struct alignas(64) Block {
  enum class State : std::uint8_t {
    free,
    live,    ///< The program has it.
    pending  ///< The program has freed it, but queued work may still use it.
  };

  size_t requested() const noexcept { return size - padding; }
  Address end() const noexcept { return address + size; }

  Address address = 0;
  size_t size = 0;
  Segment* segment = nullptr;
  Block* below = nullptr;  ///< Its neighbours by address.
  Block* above = nullptr;

  // A free block uses the first member of each union, and any other block the second.
  union {
    Block* previous_free = nullptr;
    Account* account;
  };
  union {
    Block* next_free = nullptr;
    std::uint64_t id;  ///< Unique on the device, unlike the address and the record.
  };
  std::uint32_t padding = 0;  ///< The size less the requested bytes.
  union {
    std::uint16_t size_class = 0;  ///< Which free list the block is in.
    SiteId site;
  };
  State state = State::free;
  bool synchronous : 1 = false;  ///< CU_POINTER_ATTRIBUTE_SYNC_MEMOPS.

  /// The block is a stand-in: it serves a request to one of the `ProgramPools`.
  bool stream_ordered : 1 = false;
};
static_assert(sizeof(Block) == 64);

/// A weak reference to a live or pending block. While the arena's lock is released, the block's
/// context may be destroyed and its record reused.
class BlockRef {
 public:
  explicit BlockRef(Block& block) noexcept : record_(&block), id_(block.id) {}

  /// Returns the block, or null if it has been released.
  Block* get() const noexcept ARENA_LOCKED {
    return record_->state != Block::State::free && record_->id == id_ ? record_ : nullptr;
  }

 private:
  Block* record_;
  std::uint64_t id_;
};

}  // namespace spillway
