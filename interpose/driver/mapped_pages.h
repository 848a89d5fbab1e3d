// One context's virtual memory, for SPILLWAY_POOL=mapped.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "interpose/driver/device_pages.h"

namespace spillway {

class MappedPages final : public GranuleSource {
 public:
  /// Why the device can't have such memory. Empty if it can.
  static std::string obstacle(CUdevice device);

  MappedPages(const DevicePages& context, CUdevice device);

  Status reserve(size_t bytes, Extent& range) override;
  Status map(std::span<const Extent> granules) override;
  void unmap(const Extent& granule) noexcept override;

  /// To what is mapped now, and to what will be.
  CUresult grant_access(CUdevice peer);

  /// The driver's virtual memory outlives a context. Needs `context_lifetimes` alone.
  void end() noexcept;

 private:
  using Mappings = std::map<Address, size_t>;

  CUresult map_one(Address base, size_t size) const noexcept;
  static CUresult set_access(const Mappings& mappings,
                             std::span<const CUmemAccessDesc> access) noexcept;

  const DevicePages& context_;
  CUmemAllocationProp properties_;

  std::mutex mutex_;
  std::vector<CUmemAccessDesc> access_;  ///< The device's own comes first.
  std::vector<Extent> ranges_;
  Mappings mappings_;
};

}  // namespace spillway
