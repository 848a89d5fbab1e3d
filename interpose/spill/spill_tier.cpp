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
    return "the GPU isn't a NUMA node, so system-allocated memory would never move to the device";
  }
  return nullptr;
}

/// Maps private anonymous memory, which is the only kind that can migrate to the device. The
/// mapping is aligned to the device's 2 MiB pages.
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
  return "the device doesn't support concurrent managed access";
}

CUresult managed_map(Extent& extent) {
  CUdeviceptr base = 0;
  const CUresult result = driver().cuMemAllocManaged(&base, extent.size, CU_MEM_ATTACH_GLOBAL);
  extent.base = base;
  return result;
}

const char* pinned_obstacle(CUdevice device, bool /*chosen*/) {
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) != 0) return nullptr;
  return "the device doesn't support unified addressing";
}

/// With unified addressing, the host pointer is also valid on the device.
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

/// Advises a range's first part to prefer the device, and the rest to prefer the host.
CUresult advise_split(CUdevice device, Address base, Split split) {
  constexpr CUmem_advise prefer = CU_MEM_ADVISE_SET_PREFERRED_LOCATION;
  const Address rest = base + split.device;
  if (const CUresult result = advise(base, split.device, prefer, device)) return result;
  if (const CUresult result = advise(rest, split.host, prefer, CU_DEVICE_CPU)) return result;
  // Without this advice the device would fault on the host part, instead of reading it in place.
  return advise(rest, split.host, CU_MEM_ADVISE_SET_ACCESSED_BY, device);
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
  if (const CUresult result = map(extent)) return result;
  const CUresult result = adopt(device, extent, extent.size);
  if (result != CUDA_SUCCESS) unmap(extent);
  return result;
}

CUresult SpillTier::adopt(CUdevice device, Extent& extent, size_t host_bytes) const {
  extent.tier = static_cast<std::uint8_t>(std::ranges::find(all_tiers, this) - all_tiers.begin());
  // All managed memory gets the host as its preferred location, because a prefetched page stays on
  // the device regardless. If a page preferred the device, it would fault back after an eviction
  // and evict another page.
  const size_t advised = this == &managed_tier ? extent.size : host_bytes;
  return splits ? advise_split(device, extent.base, {extent.size - advised, advised})
                : CUDA_SUCCESS;
}

CUresult SpillTier::move(CUdevice device, Address base, size_t bytes, bool to_host,
                         CUstream stream) const {
  const auto send = [&](bool on_host) {
    const Split split = on_host ? Split{.host = bytes} : Split{.device = bytes};
    const CUresult result =
        this == &sam_tier ? retry_once(advise_split, device, base, split) : CUDA_SUCCESS;
    return result != CUDA_SUCCESS ? result
                                  : prefetch(base, bytes, on_host ? CU_DEVICE_CPU : device, stream);
  };
  const CUresult result = send(to_host);
  if (result != CUDA_SUCCESS) send(!to_host);
  return result;
}

/// The driver holds the process's mmap lock throughout one prefetch call, which stalls every thread
/// that maps or unmaps memory meanwhile. So a long range is prefetched in pieces.
CUresult prefetch(Address base, size_t bytes, CUdevice where, CUstream stream) {
  constexpr size_t largest_piece = 64 * MiB;
  for (size_t done = 0; done < bytes; done += largest_piece) {
    const size_t piece = std::min(largest_piece, bytes - done);
    const CUresult result =
        retry_once(driver().cuMemPrefetchAsync, base + done, piece, where, stream);
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

}  // namespace spillway
