// Measures the device memory of one test, for the pytest plugin. It counts only the blocks that are
// allocated while it runs, so what earlier tests and shared fixtures hold or free doesn't matter.
// Under PyTorch the blocks are the tensors, and not the segments of PyTorch's cache.
#pragma once

#include <atomic>
#include <map>
#include <unordered_map>
#include <vector>

#include "pools/base/spin_lock.h"
#include "pools/stats/usage.h"

namespace spillway {

class TestMeter {
 public:
  struct Site {
    size_t bytes_live = 0;
    size_t bytes_at_peak = 0;  ///< What the site held when the test's total was highest.
    std::uint64_t peaks_seen = 0;
  };

  struct Reading {
    std::map<SiteId, Site> sites;
    std::vector<std::pair<Address, SiteId>> live_blocks;
    size_t bytes_spilled = 0;  ///< The most that was on the host, beyond what was at the start.
  };

  /// Returns the process's meter, or null if the plugin hasn't called `create`.
  static TestMeter* in_use() noexcept { return in_use_.load(std::memory_order_acquire); }
  static TestMeter& create();

  /// Forgets the previous test's blocks. `bytes_spilled` is what the process has on the host now.
  void restart(size_t bytes_spilled);

  /// While the meter is paused it ignores new blocks, but still sees the frees of its own.
  void set_paused(bool is_paused, size_t bytes_spilled);

  void allocated(Address address, size_t bytes, SiteId site);
  void freed(Address address);

  /// Call this after each spill, with all that the process has on the host.
  void note_spilled(size_t bytes_spilled);

  Reading read();

 private:
  struct Block {
    size_t bytes;
    SiteId site;
  };

  /// A peak doesn't visit every site. Instead a site records what it held at the latest peak when
  /// it next changes, which is when this is called.
  Site& caught_up(Site& site) const noexcept REQUIRES(lock_);

  static inline std::atomic<TestMeter*> in_use_{nullptr};

  SpinLock lock_;
  bool is_paused_ GUARDED_BY(lock_) = true;
  std::unordered_map<Address, Block> blocks_ GUARDED_BY(lock_);
  std::map<SiteId, Site> sites_ GUARDED_BY(lock_);
  Gauge bytes_ GUARDED_BY(lock_);
  std::uint64_t peaks_ GUARDED_BY(lock_) = 0;
  size_t bytes_spilled_by_others_ GUARDED_BY(lock_) = 0;
  size_t bytes_spilled_at_pause_ GUARDED_BY(lock_) = 0;
  size_t most_spilled_ GUARDED_BY(lock_) = 0;
};

}  // namespace spillway
