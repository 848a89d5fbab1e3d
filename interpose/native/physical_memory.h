// Tracks the physical memory that the program has created with `cuMemCreate`, with its handles and
// mappings.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "interpose/native/counted_block.h"
#include "interpose/spill/host_budget.h"
#include "interpose/spill/host_handles.h"

namespace spillway {

/// The memory of one `cuMemCreate` call. Like the driver's allocation, this record lives until its
/// last handle has been released and its last mapping unmapped.
///
/// The program always gets a real handle of the driver's. If the memory is split between the device
/// and the host, that is the handle of the device part. Wherever the program maps it, Spillway maps
/// the host part directly after it.
struct PhysicalAllocation {
  PhysicalAllocation(size_t bytes, const CUmemAllocationProp& properties)
      : bytes(bytes), properties(properties) {}
  PhysicalAllocation(PhysicalAllocation&&) = delete;
  ~PhysicalAllocation();

  CUdevice device() const noexcept { return properties.location.id; }
  size_t device_bytes() const noexcept { return bytes - host_bytes; }
  bool is_split() const noexcept { return host_part != 0; }

  /// Describes the host part for `HostBudget`, which identifies memory by an address. A handle has
  /// no address, so this record's own address is used.
  Extent on_host() const noexcept { return {reinterpret_cast<Address>(this), host_bytes}; }

  const size_t bytes;
  const CUmemAllocationProp properties;  ///< As the program passed them.
  Handle handle = 0;                     ///< The handle that the program has.
  Handle host_part = 0;                  ///< Nonzero only if the memory is split.
  size_t host_bytes = 0;
  HostBudget* host_budget = nullptr;  ///< Set while that budget counts the host part.
  CountedBlock counted;
};

class PhysicalMemory {
 public:
  using Memory = std::shared_ptr<PhysicalAllocation>;

  struct Mapping {
    Address base = 0;
    size_t size = 0;

    /// Null if the memory was imported, or if the program itself created it on the host.
    Memory memory;
  };

  /// A contiguous range that lies wholly on the device or wholly on the host.
  struct Run {
    Address base = 0;
    size_t size = 0;
    bool is_on_host = false;
  };

  /// Records one reference to the handle. Call this for each create, retain or import.
  void add_handle(const Memory& memory);
  void add_mapping(const Mapping& mapping);

  /// These return the memory of a handle, and the mapping that contains an address. The result is
  /// null or empty if Spillway doesn't know the memory.
  Memory behind(Handle handle);
  Mapping mapping_around(Address address);

  /// Returns any one allocation that lies wholly on `device`, or an empty result. A mapping is
  /// preferred. Otherwise `base` is 0, and the program still holds the allocation's handle.
  Mapping any_on(CUdevice device);

  /// Whether the program has ever mapped memory that has spilled, wholly or in part.
  bool has_spilled() const noexcept { return has_spilled_; }

  /// Returns the base of each mapping that starts in the range.
  std::vector<Address> bases_in(Address base, size_t size);

  /// Splits a range into runs at each seam, where device memory meets host memory. A range without
  /// a seam is returned as it is. The result is empty if the mappings that the range touches have a
  /// seam, and the range doesn't consist exactly of whole mappings.
  std::vector<Run> runs_in(Address base, size_t size);

  /// `call` makes the driver release the handle, or unmap the range. The records are removed before
  /// the call, because the driver may give the same handle or addresses to another thread at once.
  /// They are put back if the call fails.
  CUresult release(Handle handle, auto call) { return release_records(handles_, handle, 0, call); }
  CUresult unmap(Address base, size_t size, auto call) {
    return release_records(mappings_, base, size, call);
  }

  /// Whether the program has ever called `cuMemExportToShareableHandle`.
  std::atomic<bool> has_exported{false};

 private:
  using Table = std::multimap<std::uint64_t, Mapping>;

  CUresult release_records(Table& table, std::uint64_t key, size_t span, auto call) {
    Table taken = take(table, key, span);
    const CUresult result = call();
    if (result == CUDA_SUCCESS) return result;
    const LockGuard locked(lock_);
    table.merge(taken);
    return result;
  }

  /// Removes and returns the entries whose keys lie in [`key`, `key + span`). For the table of
  /// handles a `span` of 0 removes one entry at `key`, which is one reference.
  Table take(Table& table, std::uint64_t key, size_t span);

  std::atomic<bool> has_spilled_{false};
  SpinLock lock_;   ///< Guards both tables.
  Table handles_;   ///< By handle, with one entry for each reference.
  Table mappings_;  ///< By base address.
};

}  // namespace spillway
