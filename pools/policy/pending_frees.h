// Pending frees: blocks that the program has freed, but that queued GPU work may still use. They
// come from frees that don't wait for the GPU: `cuMemFreeAsync`, frees under
// SPILLWAY_FREE=deferred, and frees during a stream capture. Each block stays out of use until no
// queued work can touch it.
#pragma once

#include "pools/policy/reclaimer.h"

namespace spillway {

class PendingFrees {
 public:
  /// Pending frees are numbered in order. A caller reads `mark()` before it synchronizes a heap's
  /// context. That heap's frees up to the mark are then known to be safe, even without a fence.
  using Mark = std::uint64_t;

  PendingFrees(Arena& arena, Budget& budget, Reclaimer& reclaimer, const AllocatorOptions& options)
      : arena_(arena), budget_(budget), reclaimer_(reclaimer), options_(options) {}

  Mark mark() const noexcept { return last_number_.load(std::memory_order_acquire); }
  bool empty() const noexcept ARENA_LOCKED { return unordered_.empty() && in_streams_.empty(); }

  /// Frees a block behind `fence`, which was recorded in `stream`, or is null for a free during a
  /// capture. The fence is moved from only if it is kept, so that the caller can otherwise destroy
  /// it without the arena's lock.
  Status free_behind(const FreeRequest& request, std::unique_ptr<Fence>& fence,
                     StreamKey stream = {}) ARENA_LOCKED;

  struct Reuse {
    Block* block = nullptr;
    std::unique_ptr<Fence> fence;  ///< The caller must destroy this without the arena's lock.

    /// If no block was found, the size of the largest block that was too small.
    size_t outgrown = 0;
  };

  /// Takes a block that was freed in `stream` and suits a request of `bytes`. The stream can use
  /// the block at once, because its later work runs after the work that used the block.
  /// With `must_suit_well` the block must be about the request's size, and come from a pool.
  Reuse take_from_stream(const Heap& heap, StreamKey stream, size_t bytes,
                         bool must_suit_well = false) noexcept ARENA_LOCKED;

  /// Waits until no other thread is in `collect`, which takes the entries out of their queues while
  /// it polls their fences. Call this before `take_from_stream`, which would miss those blocks. It
  /// never waits for the GPU.
  void wait_for_collection() ARENA_LOCKED;

  /// Frees a block under SPILLWAY_FREE=deferred. `fence` covers all of the context's work, and
  /// `before` is the value of `mark()` from before the fence was set.
  Status defer(const FreeRequest& request, std::unique_ptr<Fence>& fence, Mark before) ARENA_LOCKED;

  /// Releases the pending blocks that are known to be safe, other than deferred ones, without
  /// waiting. A caller that has just synchronized a heap's context passes that heap, and the mark
  /// from before its wait.
  void collect(const Heap* waited_for = nullptr, Mark before_wait = 0) ARENA_LOCKED;

  /// Releases a heap's deferred blocks whose fences have passed, without waiting. Returns true if
  /// it has released any, and has found none still pending.
  bool collect_deferred(Heap& heap) ARENA_LOCKED;

  /// Releases a heap's pending blocks that have no fence, if the heap's context is idle. Such
  /// blocks normally end at the next free's wait, but that free may never come.
  void collect_if_idle(Heap& heap) ARENA_LOCKED;

  /// These wait for the GPU, and return whether they released any block.
  bool finish_deferred(Heap& heap) ARENA_LOCKED;
  bool finish_all() ARENA_LOCKED;

 private:
  struct PendingFree {
    std::optional<BlockRef> block;
    Heap* heap = nullptr;
    std::unique_ptr<Fence> fence;
    Mark number = 0;

    /// For a deferred free, the mark from before its fence was set. That fence covers the whole
    /// context, so its passing is as good as a wait.
    Mark before_fence = 0;
  };
  using Queue = std::list<PendingFree>;
  enum class Verdict : std::uint8_t { finished, pending, this_and_the_rest_pending };

  /// Takes the block back from the program, and appends an entry for it to `queue`. Returns null if
  /// the block no longer exists.
  Block* enqueue(Queue& queue, const FreeRequest& request) ARENA_LOCKED;

  /// Calls `visit(poll)` with `poll_mutex_` held, and returns whether any block was released. If
  /// another thread holds the mutex, it does nothing unless `may_wait` is set.
  ///
  /// `poll(queue, judge)` calls `judge` for the queue's entries without the arena's lock, and
  /// releases each block for which it returns `Verdict::finished`.
  bool with_polling(bool may_wait, auto visit) ARENA_LOCKED;
  bool poll(Queue& queue, auto judge, Heap::Segments& leaving) ARENA_LOCKED;
  void poll_each_stream(auto poll, auto judge) ARENA_LOCKED;
  static Verdict wait_for_fence(const PendingFree& free) noexcept ARENA_UNLOCKED;

  Arena& arena_;
  Budget& budget_;
  Reclaimer& reclaimer_;
  const AllocatorOptions& options_;
  std::atomic<Mark> last_number_{0};
  Queue unordered_ ARENA_GUARDED;                        ///< The frees that are in no stream.
  std::map<StreamKey, Queue> in_streams_ ARENA_GUARDED;  ///< Each queue's fences pass in order.
  std::map<const Heap*, Queue> deferred_ ARENA_GUARDED;  ///< Their fences pass in order.

  bool is_collecting_ ARENA_GUARDED = false;

  /// The threads in `wait_for_collection`. No new collection begins while there are any.
  unsigned waiting_for_collection_ ARENA_GUARDED = 0;

  /// Held while a queue's entries are taken out for polling. A thread that must wait for all
  /// pending frees takes it too, and so misses none.
  Mutex poll_mutex_;
};

}  // namespace spillway
