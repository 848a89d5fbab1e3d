// A random CUDA program. Some of its calls are wrong, but its work never races, so every result
// follows from its seed.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "tests/differential/importer.h"
#include "tests/differential/transcript.h"

struct Manners {
  /// Other programs run in the process at the same time. This one then resets nothing, disturbs no
  /// capture and uses no address that they might have been given.
  bool in_company = false;

  /// Any block may be a spilled one, which is managed memory and can't be exported.
  bool may_spill = false;

  /// A stream-ordered block may end with its context, as one in the pinned tier does.
  bool may_lose_blocks = false;

  /// The host doesn't count on a free's wait, though queued work still does.
  bool may_defer = false;

  /// Blocks are of a kind that legacy IPC refuses.
  bool never_exports = false;

  /// The program runs under a sanitizer. GCC 12's runtimes don't protect their allocator's locks
  /// from `fork`, so a child can hang on one that another thread held, even without Spillway.
  bool child_may_hang = false;
};

class Program {
 public:
  Program(std::uint64_t seed, Manners manners, Importer& importer);

  /// Any thread may take the next step.
  void step();

  const Transcript& transcript() const { return seen_; }

 private:
  /// The first two are the devices' primary contexts, and the last is a green one on device 0.
  static constexpr size_t places = 5;
  static constexpr size_t green = places - 1;

  struct Place {
    CUcontext context = nullptr;
    std::array<CUstream, 2> streams{};
    CUstream capture_stream = nullptr;
    std::optional<std::uint64_t> captured_block;  ///< Set while a capture runs.
  };

  struct Block {
    enum class Kind { plain, managed, stream_ordered, mapped };

    bool outlives_its_context() const { return kind >= Kind::stream_ordered; }

    std::uint64_t serial = 0;
    CUdeviceptr base = 0;
    size_t size = 0;
    Kind kind{};
    size_t owner = 0;
    size_t home = 0;  ///< All work on the block is in one stream of this place.
    CUstream stream = nullptr;
    bool is_in_own_pool = false;
    std::uint64_t buffer_id = 0;
    size_t reserved = 0;  ///< A mapped block lies at the start of so many bytes of mappings.
    bool racy = false;    ///< Its content is no longer defined.
  };

  size_t below(size_t limit) { return random_() % limit; }
  size_t any_size();
  static size_t owner_of(size_t place) { return place == green ? 0 : place; }

  // contexts.cpp
  void start(size_t place);
  void enter_any_place();
  void end_a_context();
  bool free_stream_ordered_blocks(size_t owner);
  void forget(size_t place);
  void switch_peer_access();
  void grant_pool_to_peer();
  void switch_capture();
  void switch_capture_mode();

  // blocks.cpp
  void allocate();
  void leave_gaps();
  void keep(Block& block);
  void write(Block& block);
  void read_from_peer(Block& block);
  void copy(Block& block);
  void read(Block& block);
  void query(Block& block);
  void export_block(Block& block);
  void free(Block& block);
  void free_after_a_peers_work(Block& block);
  void call_wrongly(Block& block);
  void remove(const Block& block);

  // process.cpp
  void fork_and_load();
  void load_a_library();
  void allocate_in_a_cancelled_thread();

  // mappings.cpp
  bool create_and_map(Block& block);
  void query_mapping(Block& block);
  void unmap(const Block& block);

  std::mt19937_64 random_;
  Manners manners_;
  Transcript seen_;
  Importer& importer_;

  std::array<Place, places> places_;
  CUgreenCtx green_context_ = nullptr;
  size_t here_ = 0;
  std::set<std::pair<size_t, size_t>> peers_;  ///< The first can reach the second's memory.
  std::array<CUmemoryPool, 2> pools_{};        ///< One of the program's own for each device.
  std::array<bool, 2> is_pool_granted_{};      ///< To the other device.

  std::vector<Block> blocks_;
  std::uint64_t last_serial_ = 0;
  size_t stream_ordered_made_ = 0;
  std::set<std::uint64_t> buffer_ids_;
  std::set<std::string> ipc_handles_;
  std::deque<std::atomic<bool>> marks_;
};
