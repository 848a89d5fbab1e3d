#include "interpose/spill/tier_backend.h"

#include <sys/mman.h>

#include "interpose/sync/captures.h"

namespace spillway {

static bool is_managed(const Extent& extent) { return &tier_of(extent) == &managed_tier; }

/// Takes an extent's addresses out of use for good. The program may still use a stand-in whose
/// memory was freed with its context. That use must fail, and must never reach a later block at the
/// same address.
static void retire_addresses(const Extent& extent) noexcept {
  CUdeviceptr base = 0;
  if (retry_once(driver().cuMemAddressReserve, &base, extent.size, 0, extent.base, 0) ==
      CUDA_SUCCESS) {
    if (base == extent.base) return;
    retry_once(driver().cuMemAddressFree, base, extent.size);
  }
  // The driver won't reserve the range, so map it on the host instead. The driver can't hand out an
  // address that the host has mapped for something else.
  void* wanted = reinterpret_cast<void*>(extent.base);
  void* mapped =
      mmap(wanted, extent.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == wanted) return;
  if (mapped != MAP_FAILED) munmap(mapped, extent.size);
  WARN_ONCE(
      "spilled stream-ordered blocks were destroyed with their context, and Spillway can't stop "
      "the driver from reusing their addresses, so a stale pointer to one of them may point into "
      "another block");
}

Status TierBackend::acquire(GrowthPlan& plan) {
  const RelaxedCaptureMode relaxed;
  const bool may_wait = plan.call != Call::async;
  const SpillTier* tier =
      plan.evictable ? tiers_.evictable(may_wait) : tiers_.choose(plan.why_not, may_wait);
  if (tier == nullptr) return Status::out_of_memory;

  // A full device may have no room to create a stream. Managed memory then has to stay on the host,
  // because only a prefetch puts it on the device.
  const bool has_stream = tier->splits && find_stream();
  const bool can_use_device = tier == &managed_tier ? has_stream : tier->splits;
  if (plan.evictable && !can_use_device) return Status::out_of_memory;
  Extent& extent = plan.extents.front();
  if (!can_use_device) plan.granules->start_with(extent.size);
  const size_t host_bytes = plan.granules->host_bytes();
  if (!budget_.reserve(host_bytes, plan.why_not)) return Status::out_of_memory;

  try {
    if (const CUresult result = place(*tier, extent, host_bytes, has_stream)) {
      plan.why_not =
          std::string("allocating ") + tier->name + " memory returned " + error_name(result);
      budget_.cancel(host_bytes);
      return Status::out_of_memory;
    }
    const bool is_populated = is_managed(extent) ? has_stream : tier == &pinned_tier;
    budget_.placed(
        extent, is_populated ? HostBudget::Backing::populated : HostBudget::Backing::on_first_touch,
        plan.granules);
  } catch (...) {
    budget_.cancel(host_bytes);
    if (extent.base != 0) release(extent);
    throw;
  }
  return Status::ok;
}

CUresult TierBackend::place(const SpillTier& tier, Extent& extent, size_t host_bytes,
                            bool has_stream) {
  static std::atomic<std::uint64_t> last_serial{0};
  const std::shared_lock alive(context_lifetimes);
  extent.lifetime = context_.lifetime();
  extent.serial = ++last_serial;
  CUresult result = map(tier, extent, has_stream);
  if (result == CUDA_SUCCESS) {
    result = tier.adopt(tiers_.device(), extent, host_bytes);
    if (result == CUDA_SUCCESS && has_stream)
      result = populate(extent, {extent.size - host_bytes, host_bytes});
    if (result != CUDA_SUCCESS) unmap(extent);
  }
  if (result != CUDA_SUCCESS) {
    extent.base = 0;
  } else if (is_managed(extent)) {
    managed_.add(extent);
  }
  return result;
}

CUresult TierBackend::map(const SpillTier& tier, Extent& extent, bool has_stream) {
  if (pool_ != nullptr && &tier == &managed_tier && has_stream && !pool_->is_unsupported()) {
    const CUresult result = pool_->allocate(extent, context_.own_stream());
    extent.outlives_context = result == CUDA_SUCCESS;
    if (result == CUDA_SUCCESS) return result;
  }
  extent.outlives_context = pool_ != nullptr && tier.outlives_context;
  return tier.map(extent);
}

void TierBackend::unmap(const Extent& extent) noexcept {
  is_managed(extent) && extent.outlives_context ? pool_->free(extent)
                                                : tier_of(extent).unmap(extent);
}

bool TierBackend::find_stream() noexcept {
  const std::shared_lock alive(context_lifetimes);
  return context_.own_stream() != nullptr;
}

CUresult TierBackend::populate(const Extent& extent, Split split) noexcept {
  CUstream stream = context_.own_stream();
  if (stream == nullptr) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
  if (split.device > 0) managed_.note_prefetch_to_device();
  CUresult result = prefetch(extent.base, split.device, tiers_.device(), stream);
  // A failure doesn't matter for system-allocated memory. Its device part prefers the device, so it
  // still arrives there through page faults.
  if (!is_managed(extent)) return CUDA_SUCCESS;

  // Populating the host part now makes a shortage of host memory fail the request, and not a
  // kernel.
  if (result == CUDA_SUCCESS) {
    result = prefetch(extent.base + split.device, split.host, CU_DEVICE_CPU, stream);
  }
  // Wait for the prefetches. If the program touched a page before its prefetch had run, the page
  // would take host memory until the segment is freed.
  const CUresult waited = retry_once(driver().cuStreamSynchronize, stream);
  if (result == CUDA_SUCCESS) result = waited;
  return result;
}

bool TierBackend::finish_prefetches() noexcept {
  const std::shared_lock alive(context_lifetimes);
  const RelaxedCaptureMode relaxed;
  return context_.synchronize_own_stream();
}

void TierBackend::release(const Extent& extent) noexcept {
  const NoCancellation no_cancellation;
  const std::shared_lock alive(context_lifetimes);
  {
    const LockGuard locked(moving_);
    budget_.removed(extent);
    managed_.remove(extent);
  }
  // System-allocated memory belongs to the process, so it must be unmapped even if its context has
  // been destroyed. The driver has freed any other memory of a destroyed context.
  const bool is_system_allocated = tier_of(extent).outlives_context;
  if (!context_.still_owns(extent)) {
    if (is_system_allocated) return unmap(extent);
    if (pool_ != nullptr) retire_addresses(extent);
    return;
  }
  const RelaxedCaptureMode relaxed;
  context_.synchronize_own_stream();  // A prefetch of the extent may still be running.
  if (is_system_allocated || !context_.is_live()) return unmap(extent);
  in_context(context_.handle(), [&] {
    unmap(extent);
    return CUDA_SUCCESS;
  });
}

bool TierBackend::can_move() const noexcept {
  const SpillTier* tier = tiers_.expected();
  return tier != nullptr && tier->splits;
}

bool TierBackend::start_move(const Transfer& transfer) noexcept try {
  const auto& [extent, run, to_host, bytes_on_first_visit, is_urgent, is_optional] = transfer;
  const NoCaptureGuard no_capture;
  if (!tier_of(extent).splits || (!no_capture && !is_urgent)) return false;
  const std::shared_lock alive(context_lifetimes);
  const LockGuard locked(moving_);
  if (!context_.is_live() || !context_.still_owns(extent) || !budget_.holds(extent)) return false;

  // A managed page keeps its host memory while it is on the device, so only its first move to the
  // host takes any. A system-allocated page gives its host memory up.
  const size_t taken = !to_host ? 0 : is_managed(extent) ? bytes_on_first_visit : run.bytes;
  const size_t freed = to_host || is_managed(extent) ? 0 : run.bytes;
  if (is_optional && !budget_.can_spare(taken)) return false;
  if (std::string why_not; !budget_.reserve(taken, why_not)) return false;
  if (!to_host) managed_.note_prefetch_to_device();
  if (const CUresult result = prefetch_run(transfer)) {
    budget_.cancel(taken);
    log(LogLevel::debug, "device %d: moving spilled memory failed with error %d", tiers_.device(),
        result);
    return false;
  }
  if (is_managed(extent)) managed_.moved(transfer);
  budget_.moved(extent, taken, freed);
  return true;
} catch (const std::exception&) {
  return false;
}

void TierBackend::renew(const Extent& extent, GranuleMap::Run run) noexcept try {
  const NoCaptureGuard no_capture;
  if (!is_managed(extent) || !no_capture) return;
  const std::shared_lock alive(context_lifetimes);
  const LockGuard locked(moving_);
  if (!context_.is_live() || !context_.still_owns(extent) || !budget_.holds(extent)) return;
  // This is no move of the tier's, which after a failure would send the run to the host.
  const RelaxedCaptureMode relaxed;
  in_context(context_.handle(), [&] {
    CUstream stream = context_.own_stream();
    if (stream == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
    return prefetch(extent.base + run.offset, run.bytes, tiers_.device(), stream);
  });
} catch (const std::exception&) {
  // The pages stay where they are, which is never wrong.
}

CUresult TierBackend::prefetch_run(const Transfer& transfer) noexcept {
  const RelaxedCaptureMode relaxed;
  return in_context(context_.handle(), [&] {
    CUstream stream = context_.own_stream();
    if (stream == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
    return tier_of(transfer.segment)
        .move(tiers_.device(), transfer.segment.base + transfer.run.offset, transfer.run.bytes,
              transfer.to_host, stream);
  });
}

std::unique_ptr<Fence> TierBackend::fence_moves() noexcept {
  const RelaxedCaptureMode relaxed;
  // The fence's destructor takes `context_lifetimes`, so it is declared before the lock.
  std::unique_ptr<EventFence> fence;
  const std::shared_lock alive(context_lifetimes);
  CUstream stream = context_.own_stream();
  if (stream == nullptr) return nullptr;  // The context has ended, and its moves with it.
  try {
    fence = std::make_unique<EventFence>(events_.of(context_.handle()));
    if (fence->record(stream) == CUDA_SUCCESS) return fence;
  } catch (const std::exception&) {
    // Without a fence, the synchronization below serves the same purpose.
  }
  context_.synchronize_own_stream();
  return nullptr;
}

}  // namespace spillway
