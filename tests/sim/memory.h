// Allocations, with real bytes behind them. A pointer is the address of those bytes.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "tests/sim/machine.h"

namespace sim {

inline constexpr size_t packing = 512;

using Gaps = std::map<CUdeviceptr, size_t>;

/// `cut_gap` takes from the start of one.
void cut_gap(Gaps& gaps, CUdeviceptr base, size_t size);
void add_gap(Gaps& gaps, CUdeviceptr base, size_t size);

/// Whole granules of memory. Small device allocations share one.
struct Mapping {
  explicit Mapping(size_t size);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  CUdeviceptr base = 0;
  size_t size;
  Device* charged = nullptr;  ///< Null if it isn't on a device.
  Gaps gaps;                  ///< Where small allocations can go.
  int shared_file = -1;       ///< Set once it is exported.

  // For `cuMemCreate`. Its bytes lie in a file instead, so that it can be mapped twice.
  CUmemAllocationProp properties{};
  std::optional<off_t> offset_in_file;
};

struct Allocation {
  enum class Kind { device, managed, pinned, imported, stream_ordered, in_graph, mapped };

  CUdeviceptr base = 0;
  size_t size = 0;
  Kind kind{};
  Context* context = nullptr;  ///< Null if it outlives contexts.
  std::shared_ptr<Mapping> mapping;
  std::uint64_t id = 0;  ///< An import has that of its original.
  CUdevice device = 0;
  int references = 1;
  bool synchronous = false;
  Pool* pool = nullptr;       ///< Only one that is modelled.
  std::set<CUdevice> access;  ///< For a mapping.

  bool is_mapped_from_host() const { return kind == Kind::mapped && mapping->charged == nullptr; }
};

/// With the feature `no-seams`, no call can span two mappings of which just one is on the host.
void require_no_seam(const Allocation& lower, const Allocation& upper);

/// How many references there are to handles of `cuMemCreate`.
size_t handle_references();

size_t bytes_in_host_handles();

/// Whether `cuMemAddressReserve` has set the address aside.
bool is_reserved(CUdeviceptr address);

/// The file of `Mapping::offset_in_file`.
int physical_file();

void set_access(std::set<CUdevice>& devices, std::span<const CUmemAccessDesc> changes);

std::map<CUdeviceptr, Allocation>& allocations();

/// Addresses with bytes behind them, for no device's account.
CUdeviceptr map_granules(size_t size, CUdeviceptr wish = 0);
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

/// Whether the byte lies in the host's memory, whatever kind of memory it is and whatever was
/// advised.
bool is_on_host(CUdeviceptr address);

/// Calls `visit(address, bytes)` for the part of a range that lies in each granule.
void for_each_granule(CUdeviceptr address, size_t bytes, auto visit) {
  for (const CUdeviceptr end = address + bytes; address < end;) {
    const CUdeviceptr next = std::min<CUdeviceptr>(end, round_up(address + 1, granule));
    visit(address, next - address);
    address = next;
  }
}

size_t free_bytes(CUdevice device);

/// Takes whole granules from a device, evicting movable memory if need be, or fails as out of
/// memory.
void charge(CUdevice device, size_t bytes);

/// Whether a kernel in the context may use the memory. Peer access covers plain allocations alone.
bool can_reach(Context& context, const Allocation& memory);

/// Requires that devices can address the range. `device` needs access to a pool's or mapped memory.
void require_addressable(CUdeviceptr address, size_t bytes, std::optional<CUdevice> device = {});

inline unsigned char* bytes_at(CUdeviceptr address) {
  return reinterpret_cast<unsigned char*>(address);
}

}  // namespace sim
