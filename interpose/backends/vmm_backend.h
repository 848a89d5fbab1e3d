// One context's virtual memory, for SPILLWAY_POOL=mapped.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "interpose/backends/cuda_context.h"

namespace spillway {

class VmmBackend final : public Backend {
 public:
  /// Why the device can't have such memory. Empty if it can.
  static std::string obstacle(CUdevice device);

  VmmBackend(const CudaContext& context, CUdevice device);

  Status reserve_addresses(size_t bytes, Extent& range) override;
  Status acquire(GrowthPlan& plan) override;
  void release(const Extent& extent) noexcept override;

  /// Lets a peer reach what is mapped now, and what will be.
  CUresult grant_access(CUdevice peer);

  /// The driver's virtual memory outlives a context. Needs `context_lifetimes` exclusively.
  void end() noexcept;

 private:
  using Mappings = std::map<Address, size_t>;

  CUresult map_one(Address base, size_t size) const noexcept;
  static CUresult set_access(const Mappings& mappings,
                             std::span<const CUmemAccessDesc> access) noexcept;

  const CudaContext& context_;
  CUmemAllocationProp properties_;

  Mutex mutex_;
  std::vector<CUmemAccessDesc> access_ GUARDED_BY(mutex_);  ///< The device's own comes first.
  std::vector<Extent> ranges_ GUARDED_BY(mutex_);
  Mappings mappings_ GUARDED_BY(mutex_);
};

}  // namespace spillway
