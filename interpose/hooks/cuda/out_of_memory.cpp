#include "interpose/hooks/cuda/out_of_memory.h"

#include <set>

#include "interpose/hooks/hook.h"
#include "interpose/process/this_thread.h"

namespace spillway {
namespace {

bool is_first_failure_of(const char* call) {
  static Mutex mutex;
  static auto* explained = new std::set<const char*>;
  const LockGuard locked(mutex);
  return explained->insert(call).second;
}

}  // namespace

size_t make_room(const char* call, std::optional<CUdevice> device) {
  if (ContextLifetimes::is_this_thread_destroying()) return 0;  // See `ThisThread::learn_context`.
  size_t bytes = 0;
  for_each_device([&](Device& each) {
    if (device && each.ordinal() != *device) return;
    bytes += each.allocator().make_room();
    each.oom_reporter().report_room_made_for(call);
  });
  return bytes;
}

void explain_failure(const char* call, std::optional<CUdevice> ordinal) {
  Library* library = Library::running();
  if (library == nullptr || !is_first_failure_of(call)) return;
  const std::string message =
      std::string(call) +
      " ran out of memory, and the memory that this call allocates can't spill; set a larger "
      "SPILLWAY_HEADROOM to leave more device memory free for such calls";
  Device* device = ordinal ? library->registry().device_for(*ordinal) : nullptr;
  if (device == nullptr) return log(LogLevel::warn, "%s", message.c_str());
  const ThreadContext* current = this_thread.current();
  const bool observed =
      current != nullptr && &current->context->device() == device && current->context->observe();
  device->oom_reporter().report_failed_call(message, observed);
}

}  // namespace spillway

#define SPILLWAY_REPEAT(name) SPILLWAY_HOOK(name, spillway::call_with_oom_retry_here);
SPILLWAY_REPEATED_CALLS(SPILLWAY_REPEAT)
