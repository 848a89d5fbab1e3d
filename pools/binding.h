// A block that the program has freed, and that queued work may still use.
#pragma once

#include <list>
#include <memory>

#include "pools/block.h"

namespace spillway {

/// Without a fence, it takes a wait for its heap that began after it was bound.
struct Binding {
  Ticket ticket;
  Heap* heap = nullptr;
  std::uint64_t number = 0;  ///< Counts up on each device.
  std::unique_ptr<Fence> fence;
  std::uint64_t outlasts = 0;  ///< A whole context's fence is such a wait, for numbers up to this.
};

using Bindings = std::list<Binding>;

}  // namespace spillway
