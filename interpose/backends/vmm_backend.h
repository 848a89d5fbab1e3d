// The backend of SPILLWAY_POOL=mapped for one context. It uses CUDA's virtual memory management
// (VMM): the pool reserves a large address range, and each segment is a `cuMemCreate` allocation
// that is mapped into that range.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "interpose/backends/cuda_context.h"

namespace spillway {

class VmmBackend final : public Backend {
 public:
  /// Returns why the device can't use this backend, or an empty string if it can.
  static std::string obstacle(CUdevice device);

  VmmBackend(const CudaContext& context, CUdevice device);

  Status reserve_addresses(size_t bytes, Extent& range) override;
  Status acquire(GrowthPlan& plan) override;
  void release(const Extent& extent) noexcept override;

  /// Gives the device `peer` read and write access to all current and future mappings.
  CUresult grant_access(CUdevice peer);

  /// Unmaps all memory and frees the address ranges of a destroyed context, which the driver
  /// doesn't do for virtual memory. The caller must hold `context_lifetimes` exclusively.
  void end() noexcept;

 private:
  using Mappings = std::map<Address, size_t>;  ///< Sizes by base address.

  CUresult map_one(Address base, size_t size) const noexcept;
  static CUresult set_access(const Mappings& mappings,
                             std::span<const CUmemAccessDesc> access) noexcept;

  const CudaContext& context_;
  CUmemAllocationProp properties_;

  Mutex mutex_;

  /// The devices that get access to each mapping: the context's own device first, and then its
  /// peers.
  std::vector<CUmemAccessDesc> access_ GUARDED_BY(mutex_);
  std::vector<Extent> ranges_ GUARDED_BY(mutex_);
  Mappings mappings_ GUARDED_BY(mutex_);
};

}  // namespace spillway
