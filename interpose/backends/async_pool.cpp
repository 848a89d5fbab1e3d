#include "interpose/backends/async_pool.h"

#include <utility>

#include "interpose/sync/captures.h"

namespace spillway {
namespace {

bool can_export(CUdevice device, CUmemAllocationHandleType type) {
  const int types = device_attribute(device, CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES);
  return (types & type) != 0 ||
         (type == CU_MEM_HANDLE_TYPE_FABRIC &&
          device_attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) != 0);
}

CUresult create_pool(CUdevice device, CUmemAllocationHandleType type, CUmemoryPool& pool) {
  CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                            .handleTypes = type,
                            .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  if (has_hardware_decompression(device)) properties.usage = CU_MEM_POOL_CREATE_USAGE_HW_DECOMPRESS;
  return retry_once(driver().cuMemPoolCreate, &pool, &properties);
}

/// Creates a pool that can be exported as `handle`. On failure, logs the reason and returns false.
bool create_exportable(CUdevice device, ExportHandle handle, CUmemoryPool& pool) {
  const bool fabric = handle == ExportHandle::fabric;
  const auto type = fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  std::string why = "the device doesn't support that handle type";
  if (can_export(device, type)) {
    const CUresult result = create_pool(device, type, pool);
    if (result == CUDA_SUCCESS) return true;
    why = "cuMemPoolCreate returned " + error_name(result) +
          (fabric ? "; fabric handles need an IMEX channel that this user can open" : "");
  }
  log(LogLevel::warn,
      "device %d can't use SPILLWAY_EXPORT_HANDLE=%s (%s), so its async pool can't be exported",
      device, fabric ? "fabric" : "posix_fd", why.c_str());
  return false;
}

}  // namespace

std::unique_ptr<AsyncPool> AsyncPool::create(CUdevice device, ExportHandle handle,
                                             std::optional<size_t> threshold,
                                             std::string& why_not) {
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) == 0) {
    why_not = "the device doesn't support stream-ordered memory pools";
    return nullptr;
  }
  const RelaxedCaptureMode relaxed;
  CUmemoryPool pool = nullptr;
  CUresult result = CUDA_SUCCESS;
  if (handle == ExportHandle::none || !create_exportable(device, handle, pool)) {
    result = create_pool(device, CU_MEM_HANDLE_TYPE_NONE, pool);
  }
  const auto set = [&](CUmemPool_attribute attribute, auto value) {
    if (result == CUDA_SUCCESS)
      result = retry_once(driver().cuMemPoolSetAttribute, pool, attribute, &value);
  };
  // With the driver's default threshold of 0, the pool would release all its unused memory whenever
  // a free synchronizes the context.
  set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cuuint64_t{threshold.value_or(unlimited)});
  // The program may free into this pool in its own streams. With internal dependencies, the driver
  // could reuse such a block by making our request wait for the program's stream.
  set(CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0);
  if (result == CUDA_SUCCESS) return std::make_unique<AsyncPool>(pool, threshold.has_value());
  why_not = "creating a memory pool returned " + error_name(result);
  return nullptr;
}

CUresult AsyncPool::allocate(const void* owner, CUstream stream, size_t most_held, Extent& extent) {
  // Allocate the map node first, so that nothing can throw once the driver has made the block.
  Allocations record{{0, {owner, extent.size}}};
  const LockGuard locked(mutex_);
  if (std::exchange(has_orphans_, false)) release_all_of(nullptr);
  CUdeviceptr base = 0;
  CUresult result = driver().cuMemAllocFromPoolAsync(&base, extent.size, handle_, stream);
  if (result != CUDA_SUCCESS) {
    held_ = query_held();
    return result;
  }
  auto node = record.extract(0);
  node.key() = extent.base = base;
  const auto allocation = allocations_.insert(std::move(node)).position;
  allocated_ += extent.size;

  result = retry_once(driver().cuStreamSynchronize, stream);
  size_t held = query_held();
  const auto trim = [&]() REQUIRES(mutex_) {
    retry_once(driver().cuMemPoolTrimTo, handle_, 0);
    held = query_held();
  };
  // The pool may have grown although it had unused memory, or by more than the request. A trim may
  // bring it back within the limit.
  if (held > most_held) trim();
  if (result == CUDA_SUCCESS && held > most_held) result = CUDA_ERROR_OUT_OF_MEMORY;
  if (result != CUDA_SUCCESS) {
    release(allocation);
    trim();
  }
  held_ = held;
  return result;
}

void AsyncPool::free(Address base) noexcept {
  const LockGuard locked(mutex_);
  release(allocations_.find(base));
}

void AsyncPool::free_all_of(const void* owner) noexcept {
  const LockGuard locked(mutex_);
  release_all_of(owner);
}

void AsyncPool::trim_to(size_t bytes) noexcept {
  {
    const LockGuard locked(mutex_);
    if (std::exchange(has_orphans_, false)) release_all_of(nullptr);
    bytes += bytes_allocated_by_program();
  }
  retry_once(driver().cuMemPoolTrimTo, handle_, bytes);
  refresh();
}

void AsyncPool::refresh() noexcept {
  const LockGuard locked(mutex_);
  held_ = query_held();
}

CUresult AsyncPool::grant_access(CUdevice peer) noexcept {
  const CUmemAccessDesc access = full_access_for(peer);
  return retry_once(driver().cuMemPoolSetAccess, handle_, &access, 1);
}

size_t AsyncPool::query_held() const noexcept {
  cuuint64_t bytes = 0;
  const CUresult result = retry_once(driver().cuMemPoolGetAttribute, handle_,
                                     CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
  return result == CUDA_SUCCESS ? saturating_sub(bytes, bytes_allocated_by_program())
                                : held_.load();
}

size_t AsyncPool::bytes_allocated_by_program() const noexcept {
  cuuint64_t used = 0;
  if (is_shared_)
    retry_once(driver().cuMemPoolGetAttribute, handle_, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
  return saturating_sub(used, allocated_);
}

/// `cuMemFree` doesn't synchronize for memory from a stream-ordered pool. The call may fail while
/// no live context is current, and the block then becomes an orphan that is freed later.
void AsyncPool::release(Allocations::iterator allocation) noexcept {
  if (retry_once(driver().cuMemFree_v2, allocation->first) == CUDA_SUCCESS) {
    allocated_ -= allocation->second.size;
    allocations_.erase(allocation);
  } else {
    allocation->second.owner = nullptr;
    has_orphans_ = true;
  }
}

void AsyncPool::release_all_of(const void* owner) noexcept {
  for (auto next = allocations_.begin(); next != allocations_.end();) {
    const auto each = next++;
    if (each->second.owner == owner) release(each);
  }
}

}  // namespace spillway
