#include "interpose/hooks/shortage.h"

#include <set>

#include "interpose/hooks/hook.h"
#include "interpose/this_thread.h"

namespace spillway {
namespace {

bool is_first_shortage_of(const char* call) {
  static std::mutex mutex;
  static auto* explained = new std::set<const char*>;
  const std::lock_guard locked(mutex);
  return explained->insert(call).second;
}

}  // namespace

size_t make_room(std::optional<CUdevice> device) {
  if (ContextLifetimes::is_held_alone()) return 0;  // See `ThisThread::learn_route`.
  size_t bytes = 0;
  for_each_device([&](Device& each) {
    if (!device || each.ordinal() == *device) bytes += each.allocator().make_room();
  });
  return bytes;
}

void explain_shortage(const char* call, std::optional<CUdevice> ordinal, size_t bytes) {
  Library* library = Library::running();
  if (library == nullptr || !is_first_shortage_of(call)) return;
  const bool expandable =
      call == driver().cuMemCreate.name && library->callers().identify().caller == Caller::pytorch;
  const std::string message =
      std::string(call) + " ran out of memory, and what it allocates can't spill; " +
      (expandable ? "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False lets PyTorch's tensors spill"
                  : "a larger SPILLWAY_HEADROOM leaves more for such calls");
  Device* device = ordinal ? library->registry().device_for(*ordinal) : nullptr;
  if (device == nullptr) return log(LogLevel::warn, "%s", message.c_str());
  const Route* route = this_thread.route();
  const bool observed =
      route != nullptr && &route->context->device() == device && route->context->look_at_device();
  device->announcer().announce_failed_call(message, bytes, observed);
}

}  // namespace spillway

#define SPILLWAY_REPEAT(name) SPILLWAY_HOOK(name, spillway::make_room_here_for);
SPILLWAY_REPEATED_CALLS(SPILLWAY_REPEAT)
