#include "interpose/spill/spill_tier.h"

#include <algorithm>

namespace spillway {
namespace {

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

CUresult SpillTier::place(CUdevice device, Extent& extent) const {
  extent.tier = static_cast<std::uint8_t>(std::ranges::find(all_tiers, this) - all_tiers.begin());
  if (const CUresult result = map(extent)) return result;
  const CUresult result = splits ? advise_split(device, extent) : CUDA_SUCCESS;
  if (result != CUDA_SUCCESS) unmap(extent);
  return result;
}

CUresult move_border(CUdevice device, const Extent& before, size_t host_bytes, CUstream stream) {
  const bool leaves = host_bytes > before.host_bytes;
  const size_t bytes = leaves ? host_bytes - before.host_bytes : before.host_bytes - host_bytes;
  const Address base = before.end() - std::max(host_bytes, before.host_bytes);
  const auto part = [&](bool on_host) { return Extent{base, bytes, on_host ? bytes : 0}; };
  CUresult result = retry_once(advise_split, device, part(leaves));
  if (result == CUDA_SUCCESS) {
    result = retry_once(driver().cuMemPrefetchAsync, base, bytes, leaves ? CU_DEVICE_CPU : device,
                        stream);
  }
  if (result != CUDA_SUCCESS) retry_once(advise_split, device, part(!leaves));
  return result;
}

}  // namespace spillway
