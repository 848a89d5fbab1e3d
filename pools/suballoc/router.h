// A router owns the pools for ordinary requests, and picks one for each. There is a router for each
// value of SPILLWAY_POOL.
#pragma once

#include "pools/core/options.h"
#include "pools/suballoc/pool.h"

namespace spillway {

/// The pool that has to grow for a request, and by how much it would like to.
struct Route {
  Pool* pool = nullptr;
  size_t size = 0;
};

class Router {
 public:
  virtual ~Router() = default;

  /// Serves a request from free space, or returns null.
  virtual Block* take(size_t request, const sizing::Pressure& device) noexcept = 0;

  /// The last resort before spilling: any gap that fits, however poorly.
  virtual Block* scavenge(size_t /*request*/) noexcept { return nullptr; }

  virtual Route route(size_t request, const sizing::Pressure& device) noexcept = 0;

  /// They all have the same backend. The last one gets SPILLWAY_INITIAL_POOL_SIZE.
  std::vector<Pool*> pools;
};

/// Null for `Pooling::off`.
std::unique_ptr<Router> make_router(const AllocatorOptions& options, const Backends& backends,
                                    BlockStore& store);

}  // namespace spillway
