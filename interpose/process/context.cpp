#include "interpose/process/context.h"

namespace spillway {

Context::Context(CUcontext handle, Device& device, HostBudget& budget, Callers& callers,
                 Exporters& exporters, EventCaches& events, const Settings& settings)
    : device_(device),
      allocator_(device.allocator()),
      call_sites_(device.call_sites()),
      callers_(callers),
      exporters_(exporters),
      fill_(settings.fill),
      cuda_(handle, events, settings.free == Freeing::deferred),
      spills_(cuda_, device.tiers(), device.managed_segments(), budget, events),
      stand_in_spills_(cuda_, device.tiers(), device.managed_segments(), budget, events,
                       &device.managed_pool()),
      mapped_(device.pooling() == Pooling::mapped
                  ? std::make_unique<VmmBackend>(cuda_, device.ordinal())
                  : nullptr),
      async_(device.async_pool() != nullptr
                 ? std::make_unique<AsyncBackend>(cuda_, *device.async_pool())
                 : nullptr),
      heap_(device.allocator().add_heap(
          {cuda_, plain_, spills_, mapped_.get(), async_.get(),
           device.placement() == Placement::use ? &movable_ : nullptr,
           device.placement() == Placement::automatic ? &movable_ : nullptr},
          {},
          Backends{
              .context = stand_in_context_,
              .plain = stand_in_movable_,
              .spill = stand_in_spills_,
              .movable = device.placement() == Placement::use ? &stand_in_movable_ : nullptr})) {}

void Context::end() {
  fill_stream_.end();
  cuda_.end();
  if (mapped_) mapped_->end();
  if (async_) async_->end();
  allocator_.drop(heap_);
}

CUresult Context::grant_access(CUdevice peer) {
  device_.managed_segments().add_peer(peer);
  if (mapped_) return mapped_->grant_access(peer);
  return async_ ? device_.async_pool()->grant_access(peer) : CUDA_SUCCESS;
}

/// Tells the allocator whether large blocks need segments of their own, so that they can be
/// exported by IPC. Under SPILLWAY_PLACEMENT=use no pooled block can be exported, so none does.
void Context::follow_exporters() {
  const std::uint64_t changes = Exporters::changes;
  const Exporters::Evidence evidence = exporters_.evidence();
  allocator_.expect_exports(large_blocks_get_own_segments(evidence) &&
                            device_.placement() != Placement::use);
  evidence_of_exports_ = evidence;
  exporters_seen_ = changes;
}

/// `faults_seen` counts the faults of all contexts, so the driver is asked about this context.
CUresult Context::sticky_error() {
  const std::uint64_t seen = faults_seen;
  if (seen == faults_ruled_out_) return CUDA_SUCCESS;
  const RelaxedCaptureMode relaxed;
  const CUresult result = to_result(cuda_.probe_alloc_allowed());
  if (result == CUDA_SUCCESS) faults_ruled_out_ = seen;
  return result;
}

CUresult Context::allocate_with_options(Account& account, size_t bytes, bool has_missed,
                                        Address& address) {
  if (const CUresult error = sticky_error()) return error;
  if (may_exporters_have_changed()) follow_exporters();
  CallStack stack;
  const SiteId site = call_sites_.here(stack);
  if (!has_missed && !Captures::any() && !mode_scopes.any() &&
      !callers_.must_identify_caller(bytes)) {
    address = allocator_.allocate_cached(heap_, account, bytes, site);
    if (address != 0) return CUDA_SUCCESS;
    has_missed = true;
  }
  Request request{heap_, account, bytes, callers_.options_for(stack, device_.ordinal(), bytes)};
  request.options.site = site;
  request.options.in_headroom = memory_in_headroom(evidence_of_exports_, request.options.unpooled);
  const bool may_be_a_retry = request.options.refusal != Refusal::never;
  if (Captures::any()) {
    // During a capture only the driver knows whether this thread may allocate, so the cache is
    // bypassed. A first refusal is useless too, as a framework can't empty its own cache now.
    request.options.unpooled = request.options.during_capture = true;
    request.options.refusal = Refusal::never;
  }
  if (!has_missed) address = allocator_.allocate_cached(request);
  const bool was_cached = address != 0;
  const Outcome outcome = was_cached ? Outcome{} : allocator_.allocate_slowly(request);
  if (may_be_a_retry) {
    callers_.first_refusals().note(device_.ordinal(), bytes, outcome.refused_first);
  }
  if (was_cached) return CUDA_SUCCESS;
  // If this request has turned on the recording of stacks, its block was counted without a site.
  if (const SiteId first = device_.oom_reporter().start_stacks_if_short(outcome, request.options)) {
    if (outcome.address != 0) allocator_.attribute(outcome.address, first);
  }
  device_.oom_reporter().report(outcome, bytes, request.options);
  address = outcome.address;
  return to_result(outcome.status);
}

CUresult Context::fill(Address address, size_t bytes) {
  // All ones make a NaN of every floating-point type, and -1 of every signed integer.
  const unsigned char value = fill_ == Fill::zero ? 0 : 0xFF;
  std::shared_lock alive(context_lifetimes);
  const CUresult result = in_context(cuda_.handle(), [&] {
    const RelaxedCaptureMode relaxed;
    CUstream stream = nullptr;
    if (const CUresult found = fill_stream_.find(stream)) return found;
    const CUresult queued = driver().cuMemsetD8Async(address, value, bytes, stream);
    return queued != CUDA_SUCCESS ? queued : driver().cuStreamSynchronize(stream);
  });
  alive.unlock();
  if (result != CUDA_SUCCESS) allocator_.free(address);
  return result;
}

}  // namespace spillway
