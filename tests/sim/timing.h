// The modelled clock, and the link between host and device. README.md describes the model.
//
// Times are in modelled seconds since the process began. Unless SIMCUDA_TIMING is set, nothing
// takes any time and the clock stays at 0. Every function here needs the big lock.
#pragma once

#include <cstddef>

namespace sim::timing {

/// Ends the process with a message if one of the model's variables has a bad value.
bool is_on();

double now();

/// A blocking wait. The process catches up with the clock at its next call that lets time pass.
void wait_until(double end);

/// When the link will have finished all that has been queued on it.
double link_idle_at();

/// The ways in which a granule gets to a new place. Each has a cost of its own.
enum class Transfer {
  copy,     ///< A prefetch or an eviction.
  fault,    ///< An access to a page that lies elsewhere.
  no_bytes  ///< The page is new or was discarded, so there is nothing to copy.
};

/// Queues one granule behind everything else on the link, and returns when it will arrive.
double queue_on_link(Transfer transfer);

}  // namespace sim::timing
