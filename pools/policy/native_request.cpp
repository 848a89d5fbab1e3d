#include "pools/policy/native_request.h"

namespace spillway {

static AllocOptions options_of(const NativeCall& call) {
  AllocOptions options = call.options;
  options.call = call.block.call;
  options.site = call.block.site;
  return options;
}

NativeRequest::NativeRequest(Policies& device, NativeSource& source, const NativeCall& call)
    : SlowRequest(*call.block.account, call.block.bytes, options_of(call)),
      device_(device),
      arena_(device.arena),
      budget_(device.budget),
      block_(call.block),
      heap_(call.heap),
      source_(source) {}

bool NativeRequest::allocate_as_usual() {
  return observe() || allocate_on_device(Headroom::required);
}

bool NativeRequest::reclaim_and_allocate() {
  const std::uint64_t releases_before = budget_.releases();
  release_idle_segments();
  budget_.trim_program_pools();
  observe();
  return budget_.releases() != releases_before && allocate_on_device(Headroom::required);
}

void NativeRequest::release_idle_segments() {
  device_.pending.finish_all();
  device_.reclaimer.release_idle(unlimited);
  budget_.wait_for_releases();
}

/// Small blocks in evictable segments may take a few granules more than they would have without
/// Spillway. If only those keep the request from fitting, the driver is asked all the same, and
/// evicts them. See `PooledRequest::grow_into_headroom`.
bool NativeRequest::allocate_on_device(Headroom kind) {
  const size_t headroom = budget_.headroom(kind);
  budget_.wait_for_turn(in_granules(), headroom);
  const size_t needed = cost(headroom);
  const bool may_evict = budget_.may_use_headroom() && heap_ != nullptr &&
                         heap_->has_had_shared_evictable && budget_.may_overcommit(needed);
  return (may_evict || budget_.admits(needed, needed, headroom)) && ask_the_driver(headroom);
}

bool NativeRequest::ask_the_driver(size_t headroom) {
  const size_t tolerated = std::max(budget_.excess(headroom), sizing::driver_pool_step);
  const auto reservation = budget_.reserve(in_granules());
  outcome.status = arena_.unlocked([this] { return source_.allocate(); });
  if (outcome.status == Status::ok && !keep_allocation(headroom, tolerated)) {
    outcome.status = Status::out_of_memory;
  }
  if (outcome.status == Status::ok) count_block();
  return outcome.status != Status::out_of_memory;
}

bool NativeRequest::spill(Headroom kind) {
  const size_t headroom = budget_.headroom(kind);
  budget_.wait_for_turn(in_granules(), headroom);
  // A split handle can't be exported. So a handle that would have fitted without Spillway goes to
  // the host whole, and stays exportable.
  const bool stays_whole = source_.is_exportable() && budget_.would_fit_unpooled(bytes);
  size_t device_bytes = stays_whole ? 0 : round_down(budget_.room(headroom), sizing::granule);
  const auto reservation = budget_.reserve(device_bytes);
  outcome.status =
      arena_.unlocked([&] { return source_.spill(device_bytes, outcome.why_not_spilled); });
  if (outcome.status != Status::ok) return outcome.status != Status::out_of_memory;
  outcome.host_bytes = block_.host_bytes = bytes - device_bytes;
  count_block();
  budget_.note_spill(options.refusal);
  return true;
}

/// An error here doesn't end the request, as the program's own call will give that error too.
bool NativeRequest::observe() {
  heap_ != nullptr ? void(budget_.observe(*heap_)) : budget_.follow_program_pools();
  return false;
}

void NativeRequest::count_block() {
  arena_.stats.allocated(block_);
  budget_.add(block_);
}

}  // namespace spillway
