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
  unpooled
};

inline constexpr std::array<std::string_view, 8> pool_names{
    "small", "adaptive", "exclusive", "persistent", "dedicated", "async", "spill", "unpooled"};

/// One `T` for each kind of pool.
template <class T>
struct PerPool : std::array<T, pool_names.size()> {
  T& of(PoolKind kind) { return (*this)[static_cast<size_t>(kind)]; }
  const T& of(PoolKind kind) const { return (*this)[static_cast<size_t>(kind)]; }
};

class Heap;
class Pool;
struct Block;
struct StreamUsage;

struct Page {
  Extent extent;
  PoolKind kind = PoolKind::small;
  bool cached = true;          ///< Whether it is worth keeping once it is idle.
  bool handle_is_out = false;  ///< Another process may know the page as one of its blocks.
  Heap* heap = nullptr;
  Pool* pool = nullptr;
  Block* first = nullptr;  ///< The block at its base.
  size_t blocks_in_use = 0;
  std::list<Page>::iterator place{};  ///< In its heap's list of busy or of idle pages.
};

struct Block {
  enum class State : std::uint8_t {
    free,
    held,     ///< The program has it.
    freeing,  ///< The program's free is waiting for the device, and may yet fail.
    bound     ///< The program has freed it, but queued work may still use it.
  };

  Address address = 0;
  size_t size = 0;
  Page* page = nullptr;
  Block* below = nullptr;  ///< Neighbours in the page.
  Block* above = nullptr;
  Block* previous_free = nullptr;  ///< Neighbours in a free list.
  Block* next_free = nullptr;
  State state = State::free;

  // These describe the allocation, and mean nothing while the block is free.
  bool synchronous = false;  ///< The program has asked that plain copies to it wait.
  std::uint64_t id = 0;      ///< Never reused on its device, unlike the address.
  size_t requested = 0;
  StreamUsage* stream = nullptr;
};

}  // namespace spillway
