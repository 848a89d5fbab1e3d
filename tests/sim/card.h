// The physical memory of one simulated device. With SIMCUDA_NODE, several processes share it.
//
// NVIDIA's kernel driver divides that memory in two. Plain allocations stay where they are. Managed
// memory gets 2 MiB chunks, which any process's request may evict (uvm_pmm_gpu.c).
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace sim {

inline constexpr size_t granule = size_t{2} << 20;

class Card {
 public:
  /// What a chunk holds, in the order in which `pick_root_chunk_to_evict` takes them.
  enum class Content : std::uint8_t {
    unused,     ///< Its page has moved elsewhere.
    discarded,  ///< Its page may be dropped without a copy.
    resident,
    unevictable  ///< A page of system memory under ATS, which Linux manages.
  };

  struct Chunk {
    size_t index = 0;
    std::uint64_t serial = 0;  ///< Tells it from later chunks at the same index.
  };

  /// Processes that give the same `file` share the card. With an empty one, it is private.
  Card(size_t capacity, std::string file) : capacity_(capacity), path_(std::move(file)) {}

  /// As `cuMemGetInfo` counts it: every chunk is in use, whatever it holds.
  size_t free_bytes();

  /// The plain memory of each process that uses the card, by its pid.
  std::map<int, size_t> plain_bytes_by_pid();

  /// Takes plain memory, and evicts chunks if it has to. False if that wouldn't be enough.
  bool allocate(size_t bytes);
  void release(size_t bytes);

  /// Empty if the card has no room. With `in_batches` it takes spare chunks for later requests too.
  std::optional<Chunk> take_chunk(Content content, bool in_batches);

  /// False once the chunk has been evicted. The two calls after it then do nothing.
  bool holds(const Chunk& chunk);
  void mark(const Chunk& chunk, Content content);
  void give_back(const Chunk& chunk);

 private:
  struct Entry;
  struct State;
  class Lock;

  void open();
  void join();
  void forget_ended_processes();
  size_t unclaimed() const;
  size_t evict(size_t chunks);
  Entry* entries() const;
  void vacate(Entry& entry);

  size_t capacity_;
  std::string path_;
  int file_ = -1;
  int process_ = 0;         ///< This process's index among those that share the card.
  State* state_ = nullptr;  ///< Mapped at the first use, so that a child forked before has its own.
};

}  // namespace sim
