// Background work that releases idle segments and moves spilled memory between requests.
#pragma once

namespace spillway {

/// Only the first call does anything. It must come after the driver has been initialised, so that
/// at exit the sweeps stop before the driver does.
void start_sweeping();

}  // namespace spillway
