#include "interpose/context.h"

namespace spillway {

Context::Context(CUcontext handle, Device& device, HostBudget& budget, Callers& callers,
                 EventStocks& events, const Settings& settings)
    : device_(device),
      callers_(callers),
      call_sites_(device.call_sites()),
      fill_(settings.fill),
      filler_(handle),
      pages_(handle, events, settings.free == Freeing::deferred),
      spills_(pages_, device.tiers(), budget),
      mapped_(device.pooling() == Pooling::mapped
                  ? std::make_unique<MappedPages>(pages_, device.ordinal())
                  : nullptr),
      async_(device.async_pool() != nullptr
                 ? std::make_unique<AsyncPages>(pages_, *device.async_pool())
                 : nullptr),
      heap_(device.allocator().add_heap({pages_, spills_, mapped_.get(), async_.get()})) {}

void Context::end() {
  filler_.end();
  spills_.end();
  pages_.end();
  if (mapped_) mapped_->end();
  if (async_) async_->end();
  device_.allocator().drop(heap_);
}

CUresult Context::grant_access(CUdevice peer) {
  if (mapped_) return mapped_->grant_access(peer);
  return async_ ? device_.async_pool()->grant_access(peer) : CUDA_SUCCESS;
}

CUresult Context::allocate_on_terms(StreamUsage& stream, SiteId site, size_t bytes, bool has_missed,
                                    Address& address) {
  Terms terms = callers_.terms_for(device_.ordinal(), bytes);
  terms.site = site;
  const bool may_be_a_retry = terms.refusal != Refusal::never;
  if (Captures::any()) {
    // Only the driver knows whether this thread may allocate now, and no caller can free its cache.
    terms.unpooled = terms.needs_permission = true;
    terms.refusal = Refusal::never;
  }
  if (!has_missed) address = device_.allocator().allocate_cached(heap_, stream, bytes, terms);
  const bool was_cached = address != 0;
  const Outcome outcome =
      was_cached ? Outcome{} : device_.allocator().allocate_fresh(heap_, stream, bytes, terms);
  if (may_be_a_retry) {
    callers_.first_refusals().note(device_.ordinal(), bytes, outcome.refused_first);
  }
  if (was_cached) return CUDA_SUCCESS;
  device_.announcer().announce(outcome, bytes, site);
  address = outcome.address;
  return to_result(outcome.status);
}

CUresult Context::fill(Address address, size_t bytes) {
  // All ones make a NaN of every floating-point type, and -1 of every signed integer.
  const CUresult result = filler_.fill(address, bytes, fill_ == Fill::zero ? 0 : 0xFF);
  if (result != CUDA_SUCCESS) device_.allocator().free(address);
  return result;
}

}  // namespace spillway
