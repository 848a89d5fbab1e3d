// The implementation of the public API. The inline wrappers in spillway.h find these functions with
// `dlsym`, and document them.
#include "interpose/hooks/hook.h"
#include "interpose/process/this_thread.h"

namespace spillway {
namespace {

// These must match SPILLWAY_SCOPE_* and SPILLWAY_MODE_RESIDENT in spillway.h.
constexpr int process_scope = 0;
constexpr int thread_scope = 1;
constexpr int resident_mode = 3;

/// Returns a JSON report, or an empty string if the library hasn't started or `scope` is invalid. A
/// report for the thread scope lists only the calling thread's accounts.
std::string report(int scope) {
  Library* library = Library::running();
  if (library == nullptr || (scope != process_scope && scope != thread_scope)) return {};
  Snapshot snapshot = library->reporter().snapshot(
      Reason::api, scope == process_scope ? Detail::full : Detail::brief, this_thread.account_id());
  if (scope == thread_scope) {
    for (DeviceSnapshot& device : snapshot.devices) {
      std::erase_if(device.usage.accounts, [](const Account& account) {
        return account.id == 0 || account.id != this_thread.account_id();
      });
    }
  }
  return to_json(snapshot);
}

/// Closes a thread's resident mode scope when the thread exits. While any thread has such a scope
/// open, PyTorch's requests can't spill in any thread, so a forgotten scope would stop them from
/// spilling for the rest of the run.
struct ResidentScopeCloser {
  ~ResidentScopeCloser() {
    while (mode_scopes.is_resident()) mode_scopes.close();
  }
};

/// Makes sure that SPILLWAY_LOG has been read before a warning is logged. A program may use mode
/// scopes before its first CUDA call, which is what normally reads the settings.
void read_settings() {
  guarded([] { Library::start(); });
}

}  // namespace
}  // namespace spillway

using namespace spillway;

SPILLWAY_EXPORT void spillway_push_mode(int mode) {
  if (mode == resident_mode) {
    static thread_local const ResidentScopeCloser at_thread_exit;
    return mode_scopes.open_resident();
  }
  const bool valid = mode >= 0 && mode <= static_cast<int>(Mode::dedicated);
  if (!valid) {
    read_settings();
    WARN_ONCE(
        "spillway_push_mode(%d) changes nothing, as the modes are 0 auto, 1 persistent, 2 "
        "dedicated and 3 resident",
        mode);
  }
  if (!mode_scopes.open(valid ? std::optional(static_cast<Mode>(mode)) : std::nullopt)) {
    read_settings();
    WARN_ONCE(
        "spillway_push_mode changes nothing inside %zu nested mode scopes; is a spillway_pop_mode "
        "missing?",
        ModeScopes::deepest);
  }
}

SPILLWAY_EXPORT void spillway_pop_mode() {
  if (mode_scopes.close()) return;
  read_settings();
  WARN_ONCE("%s changes nothing, as this thread has no open mode scope", __func__);
}

SPILLWAY_EXPORT void* spillway_pool_handle() {
  CUmemoryPool handle = nullptr;
  guarded([&] {
    const ThreadContext* current = this_thread.current();
    AsyncPool* pool = current != nullptr ? current->context->device().async_pool() : nullptr;
    if (pool != nullptr) handle = pool->share_handle();
  });
  return handle;
}

SPILLWAY_EXPORT size_t spillway_report(int scope, char* buffer, size_t size) {
  std::string text;
  try {
    text = report(scope);
  } catch (const std::exception& error) {
    log(LogLevel::warn, "can't make a report: %s", error.what());
  }
  if (buffer != nullptr && size > 0) buffer[text.copy(buffer, size - 1)] = '\0';
  return text.size();
}

SPILLWAY_EXPORT size_t spillway_trim() {
  size_t bytes = 0;
  guarded([&] { for_each_device([&](Device& device) { bytes += device.allocator().trim(); }); });
  return bytes;
}
