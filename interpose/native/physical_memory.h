// The program's memory from `cuMemCreate`, with its handles and mappings.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "interpose/native/counted_block.h"
#include "interpose/spill/host_budget.h"
#include "interpose/spill/host_handles.h"

namespace spillway {

/// What one `cuMemCreate` has made. It lives until its last handle and mapping have gone.
///
/// The program's handle is always one of the driver's. If the memory is split, that is the part on
/// the device, and the part on the host is mapped behind it wherever the program maps it.
struct PhysicalAllocation {
  PhysicalAllocation(size_t bytes, const CUmemAllocationProp& properties)
      : bytes(bytes), properties(properties) {}
  PhysicalAllocation(PhysicalAllocation&&) = delete;
  ~PhysicalAllocation();

  CUdevice device() const noexcept { return properties.location.id; }
  size_t device_bytes() const noexcept { return bytes - host_bytes; }
  bool is_split() const noexcept { return host_part != 0; }

  /// For the host's budget, which knows memory by an address.
  Extent on_host() const noexcept { return {reinterpret_cast<Address>(this), host_bytes}; }

  const size_t bytes;
  const CUmemAllocationProp properties;  ///< As the program has asked.
  Handle handle = 0;
  Handle host_part = 0;
  size_t host_bytes = 0;
  HostBudget* host_budget = nullptr;  ///< Set while it counts there.
  CountedBlock counted;
};

class PhysicalMemory {
 public:
  using Memory = std::shared_ptr<PhysicalAllocation>;

  struct Mapping {
    Address base = 0;
    size_t size = 0;
    Memory memory;  ///< Null if it was imported, or if the program has put it on the host.
  };

  /// Neighbouring mappings that all lie on one side.
  struct Run {
    Address base = 0;
    size_t size = 0;
    bool is_on_host = false;
  };

  /// For each reference that the program has to the handle.
  void add_handle(const Memory& memory);
  void add_mapping(const Mapping& mapping);

  /// These find nothing for memory that Spillway doesn't know.
  Memory behind(Handle handle);
  Mapping mapping_around(Address address);

  /// Some memory that lies wholly on the device. `base` is 0 if the program has a handle to it.
  Mapping any_on(CUdevice device);

  /// Whether a mapping that is partly on the host has ever been made.
  bool has_spilled() const noexcept { return has_spilled_; }

  std::vector<Address> bases_in(Address base, size_t size);

  /// Cuts a range at each seam. It is empty if the range has a seam or a split mapping in it, and
  /// isn't made of whole mappings.
  std::vector<Run> runs_in(Address base, size_t size);

  /// `call` has the driver let go of the handle, or of the range's mappings. The records are taken
  /// out first, since the driver may give their numbers to another thread at once.
  CUresult release(Handle handle, auto call) { return let_go(handles_, handle, 0, call); }
  CUresult unmap(Address base, size_t size, auto call) {
    return let_go(mappings_, base, size, call);
  }

  std::atomic<bool> has_exported{false};

 private:
  using Table = std::multimap<std::uint64_t, Mapping>;

  CUresult let_go(Table& table, std::uint64_t key, size_t span, auto call) {
    Table taken = take(table, key, span);
    const CUresult result = call();
    if (result == CUDA_SUCCESS) return result;
    const LockGuard locked(lock_);
    table.merge(taken);
    return result;
  }

  /// Those in the `span` from `key`, or with no span one at `key`.
  Table take(Table& table, std::uint64_t key, size_t span);

  std::atomic<bool> has_spilled_{false};
  SpinLock lock_;  ///< Guards both tables.
  Table handles_;
  Table mappings_;
};

}  // namespace spillway
