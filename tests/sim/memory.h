// Allocations, with real bytes behind them. A pointer is the address of those bytes.
#pragma once

#include <map>
#include <memory>

#include "tests/sim/machine.h"

namespace sim {

/// Whole granules of memory. Small device allocations share one.
struct Mapping {
  explicit Mapping(size_t size);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  CUdeviceptr base = 0;
  size_t size;
  Device* charged = nullptr;           ///< Null if it isn't on a device.
  std::map<CUdeviceptr, size_t> gaps;  ///< Where small allocations can go.
  int shared_file = -1;                ///< Set once it is exported.
};

struct Allocation {
  enum class Kind { device, managed, pinned, imported, stream_ordered, in_graph, mapped };

  CUdeviceptr base = 0;
  size_t size = 0;
  Kind kind{};
  Context* context = nullptr;  ///< Null if it outlives contexts.
  std::shared_ptr<Mapping> mapping{};
  std::uint64_t id = 0;  ///< An import has that of its original.
  CUdevice device = 0;
  int references = 1;
  bool synchronous = false;
};

std::map<CUdeviceptr, Allocation>& allocations();

/// Addresses with bytes behind them, for no device's account.
CUdeviceptr map_granules(size_t size);
std::shared_ptr<Mapping> map_on_device(CUdevice device, size_t size);

std::uint64_t new_allocation_id();
Allocation& allocate(size_t size, Allocation::Kind kind, Context& context);

/// Does nothing if that allocation has gone already, with its context.
void deallocate(CUdeviceptr base, std::uint64_t id);

/// Interior pointers and double frees are refused.
Allocation& freeable(CUdeviceptr base, bool pinned);

/// As `cuMemAlloc` and `cuMemFree` do, with their rules on captures and waiting.
CUdeviceptr allocate_now(const void* result, size_t size, Allocation::Kind kind);
void free_now(CUdeviceptr base, bool pinned);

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
