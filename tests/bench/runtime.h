// The benchmark's one way to the driver. runtime.cpp builds on it the runtime calls that the peers
// make, since NVIDIA's own runtime can't start on the simulator.
#pragma once

#include "tests/clients/thin_runtime.h"

extern const ThinRuntime thin_runtime;
