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
      heap_(device.allocator().add_heap(pages_, spills_)) {}

void Context::end() {
  filler_.end();
  pages_.end();
  device_.allocator().drop(heap_);
}

CUresult Context::allocate_fresh(StreamUsage& stream, SiteId site, size_t bytes, Address& address) {
  Terms terms = callers_.terms_for(device_.ordinal(), bytes);
  terms.site = site;
  if (Captures::any()) {
    // Only the driver knows whether this thread may allocate now, and no caller can free its cache.
    terms.unpooled = terms.needs_leave = true;
    terms.refusal = Refusal::never;
  }
  const Outcome outcome = device_.allocator().allocate_fresh(heap_, stream, bytes, terms);
  if (terms.refusal != Refusal::never) Callers::note(outcome, device_.ordinal(), bytes);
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
