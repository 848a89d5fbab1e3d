// A router owns the pools that serve ordinary requests, and chooses the pool for each request.
// SPILLWAY_POOL selects the router.
#pragma once

#include "pools/core/options.h"
#include "pools/suballoc/pool.h"

namespace spillway {

/// The pool that has to grow to serve a request, and its preferred growth in bytes.
struct Route {
  Pool* pool = nullptr;
  size_t size = 0;
};

class Router {
 public:
  virtual ~Router() = default;

  /// Serves a request from free space, or returns null.
  virtual Block* take(size_t request, const sizing::Pressure& device) noexcept = 0;

  /// The last resort before spilling: takes any free block that fits, even from a pool that
  /// wouldn't normally serve this size. Returns null if there is none.
  virtual Block* scavenge(size_t /*request*/) noexcept { return nullptr; }

  /// Returns the pool to grow, and by how much, after `take` has failed.
  virtual Route route(size_t request, const sizing::Pressure& device) noexcept = 0;

  /// The router's pools, which all use the same backend. The memory that SPILLWAY_INITIAL_POOL_SIZE
  /// reserves goes to the last pool.
  std::vector<Pool*> pools;
};

/// Returns the router for `options.pooling`, or null for `Pooling::off`.
std::unique_ptr<Router> make_router(const AllocatorOptions& options, const Backends& backends,
                                    BlockStore& store);

}  // namespace spillway
