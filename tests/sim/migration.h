// Managed and pageable memory that prefers a device. It takes up room there only once work has
// touched it, and only if there is room.
#pragma once

#include "tests/sim/machine.h"

namespace sim {

struct Advice {
  size_t preferring = 0;
  size_t migrated = 0;
};

void prefer_device(CUdeviceptr base, size_t bytes, CUdevice device);
/// What has migrated stays until it is moved.
void prefer_host(CUdeviceptr base, size_t bytes);
void move_to_host(CUdeviceptr base, size_t bytes);
/// What is evicted keeps its advice, and comes back when it is touched and there is room.
void evict(CUdevice device, size_t bytes);
void forget_advice(CUdeviceptr base, size_t bytes);
void touch(CUdeviceptr base, size_t bytes);
bool prefers_a_device(CUdeviceptr address);
Advice advice_for(CUdevice device);

}  // namespace sim
