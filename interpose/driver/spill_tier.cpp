#include "interpose/driver/spill_tier.h"

namespace spillway {
namespace {

/// Advises the extent's first part to prefer the device, and the rest to prefer the host.
CUresult advise_split(CUdevice device, const Extent& extent) {
  const auto advise = [](Address base, size_t bytes, CUmem_advise advice, CUdevice where) {
    return bytes == 0 ? CUDA_SUCCESS : driver().cuMemAdvise(base, bytes, advice, where);
  };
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
  if (const CUresult result = map(extent)) return result;
  const CUresult result = splits ? advise_split(device, extent) : CUDA_SUCCESS;
  if (result != CUDA_SUCCESS) unmap(extent);
  return result;
}

}  // namespace spillway
