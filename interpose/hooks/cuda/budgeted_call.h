// What the hooks of `cuMemCreate`, the stream-ordered calls and arrays have in common.
#pragma once

#include "interpose/hooks/hook.h"
#include "interpose/process/this_thread.h"

namespace spillway {

/// Runs `count` after a call that succeeded. The program has its memory whether or not that works.
CUresult on_success(CUresult result, auto count) {
  if (Library* library = Library::running(); library != nullptr && result == CUDA_SUCCESS) {
    guarded([&] { count(*library); });
  }
  return result;
}

/// The current context's memory, if that is on `device`.
inline Context* context_on(const Device& device) {
  const ThreadContext* current = this_thread.current();
  return current != nullptr && &current->context->device() == &device ? current->context : nullptr;
}

/// Whether the driver may be asked at once. Only its refusal then leads to `allocate_in_budget`.
inline bool goes_straight_to_driver(Library& library, Device& device) noexcept {
  return device.allocator().can_skip_budget() &&
         !library.callers().first_refusals().is_this_thread_expected_to_retry();
}

/// See `ThisThread::learn_context`.
inline bool must_bypass_budget() noexcept {
  return ContextLifetimes::is_this_thread_destroying() || frees_can_bypass_hooks;
}

/// Takes a request down the slow path, and tells the user what came of it.
template <std::derived_from<NativeSource> Source>
Outcome allocate_in_budget(Library& library, Device& device, Source& source, NativeBlock& block,
                           CallStack& stack, StreamKey stream = {}) {
  Callers& callers = library.callers();
  block.site = library.call_sites().here(stack);
  AllocOptions options = callers.options_for(stack, device.ordinal(), block.bytes, block.call);
  options.site = block.site;
  options.stream = stream;
  const bool may_be_a_retry = options.refusal != Refusal::never;
  if (Captures::any()) options.refusal = Refusal::never;  // No caller can free its cache now.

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
  if (const SiteId first = device.oom_reporter().start_stacks_if_short(outcome, options);
      first != no_site && outcome.status == Status::ok) {
    outcome.address != 0 ? device.allocator().attribute(outcome.address, first)
                         : device.allocator().attribute(block, first);
  }
  device.oom_reporter().report(outcome, block.bytes, options);
  return outcome;
}

}  // namespace spillway
