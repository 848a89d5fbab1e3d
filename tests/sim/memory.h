// Allocations, with real bytes behind them. A pointer is the address of those bytes.
#pragma once

#include <map>
#include <memory>

#include "tests/sim/machine.h"

namespace sim {

/// Whole granules of memory. Small device allocations share one.
struct Mapping {
  Mapping(size_t size, Device* charged);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  CUdeviceptr base = 0;
  size_t size;
  Device* charged;                     ///< Null if it isn't on a device.
  std::map<CUdeviceptr, size_t> gaps;  ///< Where small allocations can go.
  int shared_file = -1;                ///< Set once it is exported.
};

struct Allocation {
  enum class Kind { device, managed, pinned, imported };

  CUdeviceptr base = 0;
  size_t size = 0;
  Kind kind{};
  Context* context = nullptr;
  std::shared_ptr<Mapping> mapping;
  std::uint64_t id = 0;  ///< An import has that of its original.
  int references = 1;
};

std::map<CUdeviceptr, Allocation>& allocations();

/// In the current context.
Allocation& allocate(size_t size, Allocation::Kind kind);
void deallocate(CUdeviceptr base);

/// The allocation that holds `address`, or null.
Allocation* allocation_around(CUdeviceptr address);

size_t free_bytes(CUdevice device);

/// Takes whole granules from a device, or fails as out of memory.
void charge(CUdevice device, size_t bytes);

/// Requires that the current device can address the range.
void require_addressable(CUdeviceptr address, size_t bytes);

inline unsigned char* bytes_at(CUdeviceptr address) {
  return reinterpret_cast<unsigned char*>(address);
}

}  // namespace sim
