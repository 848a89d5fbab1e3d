#include "interpose/native/device_pools.h"

#include "interpose/sync/captures.h"
#include "pools/core/sizing.h"

namespace spillway {

size_t pool_figure(CUmemoryPool pool, CUmemPool_attribute attribute) noexcept {
  cuuint64_t bytes = 0;
  retry_once(driver().cuMemPoolGetAttribute, pool, attribute, &bytes);
  return bytes;
}

size_t DevicePools::held() noexcept {
  const LockGuard locked(mutex_);
  size_t bytes = 0;
  for (const auto& [pool, exportable] : exportable_) {
    bytes += pool_figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
  }
  // Memory that the pools have released since the last query can no longer be reused.
  note_allocation(saturating_sub(last_held_, bytes));
  return last_held_ = bytes;
}

void DevicePools::trim() noexcept {
  const LockGuard locked(mutex_);
  const RelaxedCaptureMode relaxed;
  for (const auto& [pool, exportable] : exportable_) retry_once(driver().cuMemPoolTrimTo, pool, 0);
}

void DevicePools::begin_use() {
  if (in_use_) return;
  CUmemoryPool pool = nullptr;
  if (retry_once(driver().cuDeviceGetDefaultMemPool, &pool, device_) == CUDA_SUCCESS)
    add(pool, false);
  in_use_ = true;
}

void DevicePools::add(CUmemoryPool pool, bool exportable) {
  const LockGuard locked(mutex_);
  exportable_[pool] = exportable;
}

void DevicePools::remove(CUmemoryPool pool) {
  const LockGuard locked(mutex_);
  exportable_.erase(pool);
}

bool DevicePools::has(CUmemoryPool pool) {
  const LockGuard locked(mutex_);
  return exportable_.contains(pool);
}

bool DevicePools::is_exportable(CUmemoryPool pool) {
  const LockGuard locked(mutex_);
  const auto found = exportable_.find(pool);
  return found != exportable_.end() && found->second;
}

CUmemoryPool DevicePools::current() const noexcept {
  CUmemoryPool pool = nullptr;
  retry_once(driver().cuDeviceGetMemPool, &pool, device_);
  return pool;
}

/// Small blocks are not counted, because the gaps that they leave may be of no use to a large
/// request.
void DevicePools::note_free(CUstream stream, size_t bytes) noexcept {
  if (stream == nullptr || bytes <= sizing::largest_small) return;
  set_reusable_bytes(reusable_in(stream) + bytes);
  last_freeing_stream_.store(stream, std::memory_order_relaxed);
}

}  // namespace spillway
