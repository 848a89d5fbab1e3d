// Starting the driver, and creating and destroying contexts. A context takes its segments with it.
#include <map>

#include "interpose/callers/arenas.h"
#include "interpose/hooks/cuda/out_of_memory.h"
#include "interpose/hooks/hook.h"
#include "interpose/hooks/libc/go_exit.h"

using namespace spillway;

namespace {

/// References to contexts that we have seen taken and not given back. There may be others.
template <class Key>
class References {
 public:
  void add(Key key) {
    const LockGuard locked(lock_);
    ++counts_[key];
  }

  /// Takes one away if that leaves at least `left`.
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

using Attachments = References<CUcontext>;
using Retentions = References<CUdevice>;

/// `call` may end contexts, and tells the library of those that it does.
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

/// From here on the process writes reports.
CUresult initialise(const auto& real, unsigned flags) {
  Library* library = Library::start();
  const CUresult result = real(flags);
  if (library == nullptr || result != CUDA_SUCCESS) return result;
  library->begin_reporting();
  if (library->settings().report) report_at_go_exit();
  // No driver library need have claimed Spillway yet, so `driver()` may know none.
  for (const DriverLibrary& each : driver_libraries) {
    if (&each.calls.cuInit == &real) arenas::on_driver_start(each.calls, library->settings());
  }
  return result;
}

CUresult create(const auto& real, auto... arguments) {
  const CUdevice device = std::get<sizeof...(arguments) - 1>(std::tuple(arguments...));
  return make_room_on(device, real, arguments...);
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

/// Null if it isn't active, since retaining it would then start it.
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

/// Runs `call` with `context_lifetimes` held, and again if it ran out of memory and room was made.
/// Making room takes locks that come before that one, so the lock is let go in between.
CUresult make_room_with_contexts_alive(CUdevice device, const char* name, auto call) {
  struct {
    CUresult operator()() const {
      const std::shared_lock alive(context_lifetimes);
      return body();
    }
    const char* name;
    decltype(call) body;
  } const locked{name, call};
  return make_room_on(device, locked);
}

/// A release in progress couldn't tell that it was the last if a retain came between.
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
    // One that can't be the last needn't wait for other threads' frees.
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

/// A green context holds a reference to its primary one, and that may be the last.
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
