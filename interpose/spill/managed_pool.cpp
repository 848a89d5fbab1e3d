#include "interpose/spill/managed_pool.h"

namespace spillway {

CUresult ManagedPool::create() {
  const LockGuard locked(creating_);
  if (exists()) return CUDA_SUCCESS;
  // The pool has no preferred location, because each segment gets its own `cuMemAdvise` calls.
  const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_MANAGED,
                                  .location = {CU_MEM_LOCATION_TYPE_NONE}};
  CUmemoryPool pool = nullptr;
  const CUresult result = retry_once(driver().cuMemPoolCreate, &pool, &properties);
  if (result == CUDA_SUCCESS) handle_ = pool;
  is_unsupported_ = result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED ||
                    result == missing_call;
  return result;
}

CUresult ManagedPool::allocate(Extent& extent, CUstream stream) {
  if (const CUresult result = create()) return result;
  CUdeviceptr base = 0;
  CUresult result =
      retry_once(driver().cuMemAllocFromPoolAsync, &base, extent.size, handle_.load(), stream);
  if (result != CUDA_SUCCESS) return result;
  extent.base = base;
  result = retry_once(driver().cuStreamSynchronize, stream);
  if (result != CUDA_SUCCESS) free(extent);
  return result;
}

/// For memory from a stream-ordered pool, `cuMemFree` doesn't synchronize and needs no context.
void ManagedPool::free(const Extent& extent) noexcept {
  retry_once(driver().cuMemFree_v2, extent.base);
  retry_once(driver().cuMemPoolTrimTo, handle_.load(), 0);
}

}  // namespace spillway
