#include "interpose/backends/vmm_backend.h"

#include <algorithm>

#include "interpose/sync/captures.h"
#include "pools/core/sizing.h"
#include "report/base/log.h"
#include "report/base/text.h"

namespace spillway {
namespace {

/// Asks for GPUDirect RDMA and hardware decompression where the device has them, because the
/// program expects both of memory from `cuMemAlloc`.
CUmemAllocationProp properties_for(CUdevice device) {
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0) {
    properties.allocFlags.gpuDirectRDMACapable = 1;
  }
  if (has_hardware_decompression(device))
    properties.allocFlags.usage = CU_MEM_CREATE_USAGE_HW_DECOMPRESS;
  return properties;
}

/// Unmapping also frees the physical memory, because `map_one` has already released its handle.
void unmap_one(Address base, size_t size) noexcept {
  if (const CUresult result = retry_once(driver().cuMemUnmap, base, size)) {
    log(LogLevel::info, "the driver didn't unmap %zu bytes: cuMemUnmap returned error %d", size,
        result);
  }
}

}  // namespace

std::string VmmBackend::obstacle(CUdevice device) {
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0) {
    return "the device doesn't support virtual memory management";
  }
  const CUmemAllocationProp properties = properties_for(device);
  size_t unit = 0;
  if (const CUresult result = retry_once(driver().cuMemGetAllocationGranularity, &unit, &properties,
                                         CU_MEM_ALLOC_GRANULARITY_MINIMUM)) {
    return "cuMemGetAllocationGranularity returned " + error_name(result);
  }
  if (unit > 0 && sizing::granule % unit == 0) return {};
  return "the device maps memory in units of " + readable_size(unit) +
         ", and Spillway needs units of 2 MiB";
}

VmmBackend::VmmBackend(const CudaContext& context, CUdevice device)
    : Backend(virtual_memory_traits),
      context_(context),
      properties_(properties_for(device)),
      access_{full_access_for(device)} {}

Status VmmBackend::reserve_addresses(size_t bytes, Extent& range) {
  const std::shared_lock alive(context_lifetimes);
  const LockGuard locked(mutex_);
  const RelaxedCaptureMode relaxed;
  ranges_.reserve(ranges_.size() + 1);
  CUdeviceptr base = 0;
  const CUresult result = driver().cuMemAddressReserve(&base, bytes, sizing::granule, 0, 0);
  range = {.base = base, .size = bytes, .lifetime = context_.lifetime()};
  if (result == CUDA_SUCCESS) ranges_.push_back(range);
  return to_status(result);
}

Status VmmBackend::acquire(GrowthPlan& plan) {
  // Allocate the map nodes first, so that nothing can throw once memory has been mapped.
  Mappings made;
  for (const Extent& extent : plan.extents) made[extent.base] = extent.size;
  const std::shared_lock alive(context_lifetimes);
  if (!context_.still_owns(plan.extents.front())) return to_status(CUDA_ERROR_CONTEXT_IS_DESTROYED);
  const LockGuard locked(mutex_);
  const RelaxedCaptureMode relaxed;
  CUresult result = CUDA_SUCCESS;
  auto next = made.begin();
  while (next != made.end() && (result = map_one(next->first, next->second)) == CUDA_SUCCESS)
    ++next;
  made.erase(next, made.end());
  if (result == CUDA_SUCCESS) result = set_access(made, access_);
  if (result == CUDA_SUCCESS) {
    mappings_.merge(made);
  } else {
    for (const auto& [base, size] : made) unmap_one(base, size);
  }
  return to_status(result);
}

void VmmBackend::release(const Extent& extent) noexcept {
  const std::shared_lock alive(context_lifetimes);
  if (!context_.still_owns(extent)) return;
  {
    const LockGuard locked(mutex_);
    mappings_.erase(extent.base);
  }
  const RelaxedCaptureMode relaxed;
  unmap_one(extent.base, extent.size);
}

CUresult VmmBackend::grant_access(CUdevice peer) {
  const LockGuard locked(mutex_);
  if (std::ranges::any_of(access_, [&](const auto& each) { return each.location.id == peer; })) {
    return CUDA_SUCCESS;
  }
  const RelaxedCaptureMode relaxed;
  const CUresult result = set_access(mappings_, {&access_.emplace_back(full_access_for(peer)), 1});
  if (result != CUDA_SUCCESS) access_.pop_back();
  return result;
}

void VmmBackend::end() noexcept {
  const LockGuard locked(mutex_);
  const RelaxedCaptureMode relaxed;
  for (const auto& [base, size] : mappings_) unmap_one(base, size);
  for (const Extent& range : ranges_) retry_once(driver().cuMemAddressFree, range.base, range.size);
  mappings_.clear();
  ranges_.clear();
  access_.resize(1);
}

CUresult VmmBackend::map_one(Address base, size_t size) const noexcept {
  CUmemGenericAllocationHandle memory = 0;
  if (const CUresult result = driver().cuMemCreate(&memory, size, &properties_, 0)) return result;
  const CUresult result = driver().cuMemMap(base, size, 0, memory, 0);
  retry_once(driver().cuMemRelease, memory);
  return result;
}

/// Makes one `cuMemSetAccess` call for each run of adjacent mappings.
CUresult VmmBackend::set_access(const Mappings& mappings,
                                std::span<const CUmemAccessDesc> access) noexcept {
  for (auto next = mappings.begin(); next != mappings.end();) {
    const Address start = next->first;
    Address end = start;
    for (; next != mappings.end() && next->first == end; ++next) end += next->second;
    if (const CUresult result =
            retry_once(driver().cuMemSetAccess, start, end - start, access.data(), access.size())) {
      return result;
    }
  }
  return CUDA_SUCCESS;
}

}  // namespace spillway
