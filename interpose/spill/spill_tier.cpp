#include "interpose/spill/spill_tier.h"

#include <sys/mman.h>

#include <algorithm>

#include "pools/base/huge_pages.h"
#include "pools/core/sizing.h"

namespace spillway {
namespace {

void* pointer_to(const Extent& extent) { return reinterpret_cast<void*>(extent.base); }

const char* sam_obstacle(CUdevice device, bool chosen) {
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) == 0) {
    return "the device can't address pageable memory";
  }
  const int numa = device_attribute(device, CU_DEVICE_ATTRIBUTE_NUMA_CONFIG);
  if (!chosen && shares_page_tables(device) && numa != CU_DEVICE_NUMA_CONFIG_NUMA_NODE) {
    return "the GPU is no NUMA node, so none of it would move to the device";
  }
  return nullptr;
}

/// Only private anonymous mappings migrate. They are cut to the device's 2 MiB pages.
CUresult sam_map(Extent& extent) {
  static_assert(huge_page == sizing::granule);
  extent.base = reinterpret_cast<Address>(map_huge_pages(extent.size));
  if (extent.base == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  // A fork would otherwise make every page copy-on-write, under the running GPU.
  madvise(pointer_to(extent), extent.size, MADV_DONTFORK);
  return CUDA_SUCCESS;
}

const char* managed_obstacle(CUdevice device, bool /*chosen*/) {
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0) return nullptr;
  return "the device has no concurrent managed access";
}

CUresult managed_map(Extent& extent) {
  CUdeviceptr base = 0;
  const CUresult result = driver().cuMemAllocManaged(&base, extent.size, CU_MEM_ATTACH_GLOBAL);
  extent.base = base;
  return result;
}

const char* pinned_obstacle(CUdevice device, bool /*chosen*/) {
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) != 0) return nullptr;
  return "the device has no unified addressing";
}

/// With unified addressing, the host's pointer is the device's too.
CUresult pinned_map(Extent& extent) {
  void* base = nullptr;
  const CUresult result = driver().cuMemHostAlloc(
      &base, extent.size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  extent.base = reinterpret_cast<Address>(base);
  return result;
}

void sam_unmap(const Extent& extent) { munmap(pointer_to(extent), extent.size); }
void managed_unmap(const Extent& extent) { retry_once(driver().cuMemFree_v2, extent.base); }
void pinned_unmap(const Extent& extent) { retry_once(driver().cuMemFreeHost, pointer_to(extent)); }

CUresult advise(Address base, size_t bytes, CUmem_advise advice, CUdevice where) {
  return bytes == 0 ? CUDA_SUCCESS : driver().cuMemAdvise(base, bytes, advice, where);
}

/// Advises the extent's first part to prefer the device, and the rest to prefer the host.
CUresult advise_split(CUdevice device, const Extent& extent) {
  constexpr CUmem_advise prefer = CU_MEM_ADVISE_SET_PREFERRED_LOCATION;
  const Address rest = extent.base + extent.device_bytes();
  if (const CUresult result = advise(extent.base, extent.device_bytes(), prefer, device)) {
    return result;
  }
  if (const CUresult result = advise(rest, extent.host_bytes, prefer, CU_DEVICE_CPU)) return result;
  // Without this the device faults on the host's part, rather than reading it in place.
  return advise(rest, extent.host_bytes, CU_MEM_ADVISE_SET_ACCESSED_BY, device);
}

}  // namespace

constexpr SpillTier sam_tier{"sam",
                             sam_obstacle,
                             sam_map,
                             sam_unmap,
                             /*splits=*/true,
                             /*outlives_context=*/true};
constexpr SpillTier managed_tier{"managed", managed_obstacle, managed_map, managed_unmap,
                                 /*splits=*/true};
constexpr SpillTier pinned_tier{"pinned", pinned_obstacle, pinned_map, pinned_unmap};

CUresult SpillTier::place(CUdevice device, Extent& extent) const {
  extent.tier = static_cast<std::uint8_t>(std::ranges::find(all_tiers, this) - all_tiers.begin());
  if (const CUresult result = map(extent)) return result;
  const CUresult result = splits ? advise_split(device, extent) : CUDA_SUCCESS;
  if (result != CUDA_SUCCESS) unmap(extent);
  return result;
}

CUresult move_host_boundary(CUdevice device, const Extent& before, size_t host_bytes,
                            CUstream stream) {
  const bool leaves = host_bytes > before.host_bytes;
  const size_t bytes = leaves ? host_bytes - before.host_bytes : before.host_bytes - host_bytes;
  const Address base = before.end() - std::max(host_bytes, before.host_bytes);
  return move_range(device, base, bytes, leaves, stream);
}

CUresult move_range(CUdevice device, Address base, size_t bytes, bool to_host, CUstream stream) {
  const auto part = [&](bool on_host) { return Extent{base, bytes, on_host ? bytes : 0}; };
  CUresult result = retry_once(advise_split, device, part(to_host));
  if (result == CUDA_SUCCESS) {
    result = retry_once(driver().cuMemPrefetchAsync, base, bytes, to_host ? CU_DEVICE_CPU : device,
                        stream);
  }
  if (result != CUDA_SUCCESS) retry_once(advise_split, device, part(!to_host));
  return result;
}

}  // namespace spillway
