// The host's records of device memory: pages from a source, and the blocks that tile them.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <string_view>

#include "pools/page_source.h"
#include "pools/sizes.h"

namespace spillway {

/// The pools that a report lists.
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

inline constexpr std::array<std::string_view, 9> pool_names{"small",      "adaptive",  "exclusive",
                                                            "persistent", "dedicated", "async",
                                                            "spill",      "unpooled",  "mapped"};

/// One `T` for each kind of pool.
template <class T>
struct PerPool : std::array<T, pool_names.size()> {
  T& of(PoolKind kind) { return (*this)[static_cast<size_t>(kind)]; }
  const T& of(PoolKind kind) const { return (*this)[static_cast<size_t>(kind)]; }
};

/// Names the stack from which a request came.
using SiteId = std::uint16_t;
inline constexpr SiteId no_site = 0;  ///< No stack was recorded.

class Heap;
class Pool;
struct Block;
struct StreamUsage;

struct Page {
  Extent extent;
  PoolKind kind = PoolKind::small;

  /// The pool in which reports count it. An evictable page comes from the spill source but is no
  /// spill, so it counts as unpooled.
  PoolKind listed_as = kind;
  bool cached = true;          ///< Whether it is worth keeping once it is idle.
  bool handle_is_out = false;  ///< Another process may know the page as one of its blocks.
  Heap* heap = nullptr;
  Pool* pool = nullptr;
  Block* first = nullptr;  ///< The lowest block that starts in it.
  size_t blocks_in_use = 0;
  std::uint64_t idle_since = 0;     ///< In sweeps.
  std::list<Page>::iterator place;  ///< In its heap's list of busy or of idle pages.
  Page* next = nullptr;  ///< For a granule of a mapped pool, the one that adjoins it above.
  size_t came_back = 0;  ///< For a spilled page, the bytes that have moved to the device since.
};

/// One cache line, since among very many blocks each line that is touched comes from memory.
struct alignas(64) Block {
  enum class State : std::uint8_t {
    free,
    held,     ///< The program has it.
    freeing,  ///< The program's free is waiting for the device, and may yet fail.
    bound     ///< The program has freed it, but queued work may still use it.
  };

  size_t requested() const noexcept { return size - padding; }
  Address end() const noexcept { return address + size; }

  Address address = 0;
  size_t size = 0;
  Page* page = nullptr;
  Block* below = nullptr;  ///< Neighbours in the page.
  Block* above = nullptr;

  // A free block has a place in a free list. Any other describes its allocation instead.
  union {
    Block* previous_free = nullptr;
    StreamUsage* stream;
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
  bool synchronous = false;  ///< The program has asked that plain copies to it wait.
};
static_assert(sizeof(Block) == 64);

/// Names an allocation while no lock is held. Its context may end meanwhile.
class Ticket {
 public:
  Ticket() = default;
  explicit Ticket(Block& block) noexcept : record_(&block), id_(block.id) {}

  /// Null if the allocation has gone. Needs the lock.
  Block* block() const noexcept {
    return record_->state != Block::State::free && record_->id == id_ ? record_ : nullptr;
  }

 private:
  Block* record_ = nullptr;
  std::uint64_t id_ = 0;
};

}  // namespace spillway
