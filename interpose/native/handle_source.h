// Serves one `cuMemCreate` request for the allocator's slow path: on the device, on the host, or
// split between the two.
#pragma once

#include "interpose/native/physical_memory.h"

namespace spillway {

class HandleSource final : public NativeSource {
 public:
  struct Circumstances {
    unsigned long long flags = 0;
    bool has_context = false;      ///< The current context is on this device, so probes can run.
    bool is_pytorch = false;       ///< PyTorch maps many small handles side by side.
    bool may_be_exported = false;  ///< The process has already tried to export a handle.
  };

  HandleSource(PhysicalAllocation& memory, const Circumstances& request, HostHandles& host,
               HostBudget& budget, PhysicalMemory& others)
      : memory_(memory), request_(request), host_(host), budget_(budget), others_(others) {}

  Status allocate() override;
  bool may_spill() const noexcept override;
  bool is_exportable() const noexcept override {
    return memory_.properties.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
  }
  Status spill(size_t& device_bytes, std::string& why_not) override;

 private:
  bool is_tile_pool() const noexcept {
    return (memory_.properties.allocFlags.usage & CU_MEM_CREATE_USAGE_TILE_POOL) != 0;
  }
  std::string obstacle();
  void probe_seams_with_older_memory();

  /// Creates the device part of split memory, after rounding `bytes` down to the granularity.
  /// Returns 0 if the memory can't be split, and so has to go to the host whole.
  Handle create_device_part(size_t& bytes);
  Status create_host_part(Handle& handle, size_t bytes, std::string& why_not);

  PhysicalAllocation& memory_;
  Circumstances request_;
  HostHandles& host_;
  HostBudget& budget_;
  PhysicalMemory& others_;
};

}  // namespace spillway
