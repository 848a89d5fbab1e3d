// A stream-ordered pool that the program has made or set up. It packs allocations into addresses of
// its own, and holds the chunks of device memory that they touch, and some that they no longer do.
#pragma once

#include <map>
#include <set>

#include "tests/sim/machine.h"

namespace sim {

class Pool {
 public:
  explicit Pool(const CUmemPoolProps& properties);

  /// Null for a default pool that the program hasn't set up, which keeps nothing back.
  static Pool* find(CUmemoryPool handle);
  static Pool& create(const CUmemPoolProps& properties);

  /// Such addresses are never system memory, although the host has them mapped.
  static bool any_has_reserved(CUdeviceptr address);

  /// What any wait does to every pool.
  static void release_excess();

  CUdeviceptr allocate(size_t size);
  void free(CUdeviceptr base, size_t size);
  void trim_to(size_t bytes);
  size_t reserved() const { return users_.size() * chunk_; }

  CUmemPoolProps properties;
  std::set<CUdevice> access;
  size_t threshold = 0;
  size_t used = 0;
  size_t most_used = 0;
  size_t most_reserved = 0;

 private:
  void give_up_unused(size_t chunks);

  size_t chunk_;
  size_t span_;
  CUdeviceptr base_;
  std::map<CUdeviceptr, size_t> gaps_;
  std::map<size_t, size_t> users_;  ///< For each chunk that it holds, by number.
};

}  // namespace sim
