#include "pools/heap/arena.h"

namespace spillway {

Heap& Arena::add_heap(const Backends& backends, const MakeRouter& make_router) {
  Heap& heap = heaps.emplace_back(backends, store, occupancy, make_router(store));
  heap.older = newest_heap_;
  newest_heap_ = &heap;
  return heap;
}

Status Arena::begin_free_locked(Address address, FreeRequest& request) {
  const Lock locked(*this);
  const Segment* segment = segments.find(address);
  if (segment == nullptr) return Status::not_ours;
  request = {segment->heap, address, segment->heap->lifetime};
  return segment->heap->blocks.find(address) != nullptr ? Status::ok : Status::no_such_block;
}

/// The driver must not see an address in our segments: if it were a base, the whole would be freed.
Status Arena::why_gone(const FreeRequest& request) const noexcept {
  if (request.heap->lifetime != request.lifetime) return Status::ok;
  return segments.find(request.address) != nullptr ? Status::no_such_block : Status::not_ours;
}

}  // namespace spillway
