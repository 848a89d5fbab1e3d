// Hooks for `cuInit`, and for the calls that create and destroy contexts. The driver frees a
// context's memory when the context is destroyed, so Spillway has to notice every destruction and
// forget that context's segments.
#include <map>

#include "interpose/callers/arenas.h"
#include "interpose/hooks/cuda/out_of_memory.h"
#include "interpose/hooks/hook.h"
#include "interpose/hooks/libc/go_exit.h"

using namespace spillway;

namespace {

/// Counts the references to a context that the hooks have seen taken and not yet released. The
/// count is a lower bound, because the driver may hold references that no hook has seen.
template <class Key>
class References {
 public:
  void add(Key key) {
    const LockGuard locked(lock_);
    ++counts_[key];
  }

  /// Removes one reference if at least `left` would remain, and returns whether it did.
  bool remove(Key key, size_t left) {
    const LockGuard locked(lock_);
    const auto found = counts_.find(key);
    if (found == counts_.end() || found->second <= left) return false;
    --found->second;
    return true;
  }

  void clear(Key key) {
    const LockGuard locked(lock_);
    counts_.erase(key);
  }

  static References& all() {
    static auto* references = new References;
    return *references;
  }

 private:
  SpinLock lock_;
  std::map<Key, size_t> counts_ GUARDED_BY(lock_);
};

using Attachments = References<CUcontext>;  ///< From `cuCtxAttach`.
using Retentions = References<CUdevice>;    ///< From `cuDevicePrimaryCtxRetain`.

/// Runs `call` with `context_lifetimes` held exclusively. `call` may destroy contexts, and must
/// pass each of those to `Library::forget`. If Spillway then holds nothing of the driver's, it
/// releases its claim on the driver library, so that the program can unload the library.
CUresult with_contexts_locked(auto call) {
  std::unique_lock alone(context_lifetimes);
  ++Registry::epoch;
  const CUresult result = call();
  alone.unlock();
  if (!ContextLifetimes::is_this_thread_destroying() &&
      !Library::running()->registry().needs_the_driver()) {
    DriverLibrary::release_claim();
  }
  return result;
}

/// The hook of `cuInit`. A process writes reports only once it has started CUDA.
CUresult initialise(const auto& real, unsigned flags) {
  Library* library = Library::start();
  const CUresult result = real(flags);
  if (library == nullptr || result != CUDA_SUCCESS) return result;
  library->begin_reporting();
  if (library->settings().report) report_at_go_exit();
  // `cuInit` doesn't claim a driver library, so `driver()` may still be empty. Find the library
  // that this call came through.
  for (const DriverLibrary& each : driver_libraries) {
    if (&each.calls.cuInit == &real) arenas::on_driver_start(each.calls, library->settings());
  }
  return result;
}

CUresult create(const auto& real, auto... arguments) {
  // The device is the last argument in every version of `cuCtxCreate`.
  const CUdevice device = std::get<sizeof...(arguments) - 1>(std::tuple(arguments...));
  return call_with_oom_retry_on(device, real, arguments...);
}

CUresult destroy(Library& library, const auto& real, CUcontext context) {
  library.registry().finish_deferred_frees(context);
  return with_contexts_locked([&] {
    const CUresult result = real(context);
    if (result != CUDA_SUCCESS) return result;
    Attachments::all().clear(context);
    library.forget(context);
    return result;
  });
}

CUresult attach(const auto& real, CUcontext* context, unsigned flags) {
  const CUresult result = real(context, flags);
  if (result == CUDA_SUCCESS && Library::running() != nullptr) Attachments::all().add(*context);
  return result;
}

/// A detach that matches no attach destroys the context.
CUresult detach(Library& library, const auto& real, CUcontext context) {
  if (!Attachments::all().remove(context, 0)) return destroy(library, real, context);
  const CUresult result = real(context);
  if (result != CUDA_SUCCESS) Attachments::all().add(context);
  return result;
}

bool primary_is_active(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  return retry_once(driver().cuDevicePrimaryCtxGetState, device, &flags, &active) == CUDA_SUCCESS &&
         active != 0;
}

/// Returns the device's primary context, or null if that isn't active. The handle can be had only
/// by retaining the context, which would start an inactive one.
CUcontext primary_of(CUdevice device) {
  CUcontext primary = nullptr;
  if (!primary_is_active(device) ||
      retry_once(driver().cuDevicePrimaryCtxRetain, &primary, device) != CUDA_SUCCESS) {
    return nullptr;
  }
  retry_once(driver().cuDevicePrimaryCtxRelease_v2, device);
  return primary;
}

void finish_deferred_frees_of_primary(Library& library, CUdevice device) {
  if (library.settings().free != Freeing::deferred) return;
  std::shared_lock alive(context_lifetimes);
  CUcontext primary = primary_of(device);
  alive.unlock();
  library.registry().finish_deferred_frees(primary);
}

/// Runs `call` with `context_lifetimes` held shared. If it runs out of memory, makes room and runs
/// it again. The lock is released in between, because making room takes locks that come before
/// `context_lifetimes` in the lock order.
CUresult make_room_with_contexts_alive(CUdevice device, const char* name, auto call) {
  struct {
    CUresult operator()() const {
      const std::shared_lock alive(context_lifetimes);
      return body();
    }
    const char* name;
    decltype(call) body;
  } const locked{name, call};
  return call_with_oom_retry_on(device, locked);
}

/// Holds `context_lifetimes`, because `release_primary` checks after the driver's call whether the
/// context is still active. A retain between that call and the check would hide the destruction.
CUresult retain_primary(const auto& real, CUcontext* context, CUdevice device) {
  if (Library::running() == nullptr) return real(context, device);
  return make_room_with_contexts_alive(device, real.name, [&] {
    const CUresult result = real(context, device);
    if (result == CUDA_SUCCESS) Retentions::all().add(device);
    return result;
  });
}

CUresult release_primary(Library& library, const auto& real, CUdevice device) {
  {
    // A release that can't be the last destroys nothing. It skips the exclusive lock, which would
    // wait for other threads' frees.
    const std::shared_lock alive(context_lifetimes);
    if (Retentions::all().remove(device, 1)) return real(device);
  }
  finish_deferred_frees_of_primary(library, device);
  return with_contexts_locked([&] {
    Retentions::all().remove(device, 0);
    CUcontext primary = primary_of(device);
    const CUresult result = real(device);
    if (result == CUDA_SUCCESS && !primary_is_active(device)) library.forget(primary);
    return result;
  });
}

CUresult reset_primary(Library& library, const auto& real, CUdevice device) {
  finish_deferred_frees_of_primary(library, device);
  return with_contexts_locked([&] {
    Retentions::all().clear(device);
    CUcontext primary = primary_of(device);
    const CUresult result = real(device);
    if (result == CUDA_SUCCESS) library.forget(primary);
    return result;
  });
}

CUresult create_green(Library& library, const auto& real, CUgreenCtx* context,
                      CUdevResourceDesc resources, CUdevice device, unsigned flags) {
  return make_room_with_contexts_alive(device, real.name, [&] {
    const CUresult result = real(context, resources, device, flags);
    if (result != CUDA_SUCCESS) return result;
    Registry::Green green{.primary = primary_of(device), .device = device};
    retry_once(driver().cuCtxFromGreenCtx, &green.handle, *context);
    library.registry().add_green(*context, green);
    return result;
  });
}

/// A green context holds a reference to its device's primary context. If that is the last
/// reference, destroying the green context destroys the primary context too.
CUresult destroy_green(Library& library, const auto& real, CUgreenCtx context) {
  const auto green = library.registry().find_green(context);
  if (!green) return real(context);
  library.registry().finish_deferred_frees(green->primary);
  return with_contexts_locked([&] {
    const CUresult result = real(context);
    if (result != CUDA_SUCCESS) return result;
    library.registry().remove_green(context);
    library.forget(green->handle);
    if (!primary_is_active(green->device)) library.forget(green->primary);
    return result;
  });
}

}  // namespace

SPILLWAY_HOOK_IN_EVERY_DRIVER(cuInit, initialise);
SPILLWAY_HOOK(cuCtxCreate_v2, create);
SPILLWAY_HOOK(cuCtxCreate_v3, create);
SPILLWAY_HOOK(cuCtxCreate_v4, create);
SPILLWAY_HOOK(cuCtxDestroy, WITH_LIBRARY(destroy));
SPILLWAY_HOOK(cuCtxDestroy_v2, WITH_LIBRARY(destroy));
SPILLWAY_HOOK(cuCtxAttach, attach);
SPILLWAY_HOOK(cuCtxDetach, WITH_LIBRARY(detach));
SPILLWAY_HOOK(cuDevicePrimaryCtxRetain, retain_primary);
SPILLWAY_HOOK(cuDevicePrimaryCtxRelease, WITH_LIBRARY(release_primary));
SPILLWAY_HOOK(cuDevicePrimaryCtxRelease_v2, WITH_LIBRARY(release_primary));
SPILLWAY_HOOK(cuDevicePrimaryCtxReset, WITH_LIBRARY(reset_primary));
SPILLWAY_HOOK(cuDevicePrimaryCtxReset_v2, WITH_LIBRARY(reset_primary));
SPILLWAY_HOOK(cuGreenCtxCreate, WITH_LIBRARY(create_green));
SPILLWAY_HOOK(cuGreenCtxDestroy, WITH_LIBRARY(destroy_green));
