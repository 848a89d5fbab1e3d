// The host's records of device memory: segments, which come from a backend, and the blocks in them.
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
  Call call = Call::plain;       ///< Of the request that it was made for.
  bool cached = true;            ///< Whether it is worth keeping once it is idle.
  bool evictable = false;        ///< See `GrowthPlan::evictable`.
  bool handle_exported = false;  ///< Its IPC handle has been given out for one of its blocks.
  Block* first = nullptr;        ///< The lowest block that starts in it.
  Segment* next = nullptr;       ///< In a pool whose blocks span segments, the one just above.
  size_t blocks_in_use = 0;
  std::uint64_t idle_since = 0;        ///< In sweeps.
  std::list<Segment>::iterator place;  ///< In one of its heap's lists.
};

/// One cache line, since among very many blocks every line that is touched is a cache miss.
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
    std::uint64_t id;  ///< Never reused on its device, unlike the address and the record.
  };
  std::uint32_t padding = 0;
  union {
    std::uint16_t size_class = 0;  ///< Of its free list.
    SiteId site;
  };
  State state = State::free;
  bool synchronous : 1 = false;     ///< CU_POINTER_ATTRIBUTE_SYNC_MEMOPS.
  bool stream_ordered : 1 = false;  ///< It stands in for a block of one of the `ProgramPools`.
};
static_assert(sizeof(Block) == 64);

/// A weak reference to a block. Its context may be destroyed while the lock is released.
class BlockRef {
 public:
  explicit BlockRef(Block& block) noexcept : record_(&block), id_(block.id) {}

  /// Null if the block has gone.
  Block* get() const noexcept ARENA_LOCKED {
    return record_->state != Block::State::free && record_->id == id_ ? record_ : nullptr;
  }

 private:
  Block* record_;
  std::uint64_t id_;
};

}  // namespace spillway
