// Helpers for the hooks of native allocations: the memory that the driver allocates for the program
// itself, through `cuMemCreate`, stream-ordered pools and arrays. Spillway doesn't pool that
// memory, but counts it against the device's budget.
#pragma once

#include "interpose/hooks/hook.h"
#include "interpose/process/this_thread.h"

namespace spillway {

/// Runs `count(library)` if the driver call has succeeded, and returns `result` unchanged. An
/// exception from `count` is ignored, because the program already has its memory.
CUresult on_success(CUresult result, auto count) {
  if (Library* library = Library::running(); library != nullptr && result == CUDA_SUCCESS) {
    guarded([&] { count(*library); });
  }
  return result;
}

/// Returns the calling thread's current context if that context is on `device`, and otherwise null.
inline Context* context_on(const Device& device) {
  const ThreadContext* current = this_thread.current();
  return current != nullptr && &current->context->device() == &device ? current->context : nullptr;
}

/// Whether a request may go to the driver without a check of the budget. The hook then calls
/// `allocate_in_budget` only if the driver is out of memory. A retry after a first refusal always
/// takes the slow path, so that `FirstRefusals` sees it.
inline bool goes_straight_to_driver(Library& library, Device& device) noexcept {
  return device.allocator().can_skip_budget() &&
         !library.callers().first_refusals().is_this_thread_expected_to_retry();
}

/// Whether a request must go to the driver untouched. One case is a callback that the driver runs
/// while this thread destroys a context, where the allocator's locks could deadlock. The other is a
/// process whose frees might not pass the hooks.
inline bool must_bypass_budget() noexcept {
  return ContextLifetimes::is_this_thread_destroying() || frees_can_bypass_hooks;
}

/// Serves a native request through the allocator's slow path, and reports a spill or a refusal to
/// the user. If the driver serves the request, `block` has been counted on return. `stack` holds
/// the caller's frames, so that the stack is walked at most once.
template <std::derived_from<NativeSource> Source>
Outcome allocate_in_budget(Library& library, Device& device, Source& source, NativeBlock& block,
                           CallStack& stack, StreamKey stream = {}) {
  Callers& callers = library.callers();
  block.site = library.call_sites().here(stack);
  AllocOptions options = callers.options_for(stack, device.ordinal(), block.bytes, block.call);
  options.site = block.site;
  options.stream = stream;
  const bool may_be_a_retry = options.refusal != Refusal::never;
  // A first refusal is useless during a capture, when a framework can't empty its cache.
  if (Captures::any()) options.refusal = Refusal::never;

  const Context* context = context_on(device);
  const NativeCall call{block, context != nullptr ? &context->heap() : nullptr, options};
  Outcome outcome;
  if constexpr (std::derived_from<Source, StreamOrderedSource>) {
    outcome = device.allocator().allocate_stream_ordered(source, call);
  } else {
    outcome = device.allocator().allocate_native(source, call);
  }
  if (may_be_a_retry && block.call == Call::physical) {
    callers.first_refusals().note_handle(device.ordinal(), block.bytes, outcome);
  } else if (may_be_a_retry) {
    callers.first_refusals().note(device.ordinal(), block.bytes, outcome.refused_first);
  }
  // If this request has turned on the recording of stacks, its block was counted without a site.
  if (const SiteId first = device.oom_reporter().start_stacks_if_short(outcome, options);
      first != no_site && outcome.status == Status::ok) {
    outcome.address != 0 ? device.allocator().attribute(outcome.address, first)
                         : device.allocator().attribute(block, first);
  }
  device.oom_reporter().report(outcome, block.bytes, options);
  return outcome;
}

}  // namespace spillway
