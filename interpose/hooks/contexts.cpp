// The ends of contexts, which take their pages with them, and peer access between them.
#include <set>

#include "interpose/hooks/hook.h"
#include "interpose/library.h"

using namespace spillway;

namespace {

/// Makes a call that may end a context. `ending` names that context if the call succeeded.
template <class Call, class Ending>
CUresult call_that_may_end(Call call, Ending ending) {
  return guarded([&] {
    Library* library = Library::running();
    if (library == nullptr) return call();
    CUresult result = CUDA_SUCCESS;
    library->registry().while_ending([&]() -> CUcontext {
      result = call();
      return result == CUDA_SUCCESS ? ending() : nullptr;
    });
    return result;
  });
}

CUresult destroy(const DriverCall<CUresult(CUcontext)>& call, CUcontext context) {
  return call_that_may_end([&] { return call(context); }, [&] { return context; });
}

bool primary_is_active(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  return driver().cuDevicePrimaryCtxGetState(device, &flags, &active) == CUDA_SUCCESS &&
         active != 0;
}

/// Null if it isn't active, since retaining it would then start it.
CUcontext primary_of(CUdevice device) {
  CUcontext primary = nullptr;
  if (Library::running() == nullptr || !primary_is_active(device) ||
      driver().cuDevicePrimaryCtxRetain(&primary, device) != CUDA_SUCCESS) {
    return nullptr;
  }
  driver().cuDevicePrimaryCtxRelease_v2(device);
  return primary;
}

enum class Ends { always, if_last };

CUresult end_primary(const DriverCall<CUresult(CUdevice)>& call, CUdevice device, Ends ends) {
  CUcontext primary = nullptr;
  return call_that_may_end(
      [&] {
        primary = primary_of(device);
        return call(device);
      },
      [&] { return ends == Ends::if_last && primary_is_active(device) ? nullptr : primary; });
}

/// One entry for each `cuCtxAttach` that no `cuCtxDetach` has matched. Needs `context_lifetimes`.
std::multiset<CUcontext>& attachments() {
  static auto* contexts = new std::multiset<CUcontext>;
  return *contexts;
}

/// The current context's work can reach the owner's memory, or no longer can.
CUresult note_peer(CUresult result, CUcontext owner, bool enabled) {
  return guarded([&] {
    Library* library = Library::running();
    CUcontext current = nullptr;
    if (result != CUDA_SUCCESS || library == nullptr) return result;
    if (const CUresult failure = driver().cuCtxGetCurrent(&current)) return failure;
    const std::shared_lock alive(context_lifetimes);
    if (Context* context = library->registry().context_for(owner)) {
      context->pages().remove_peer(current);
      if (enabled) context->pages().add_peer(current);
    }
    return result;
  });
}

}  // namespace

SPILLWAY_EXPORT CUresult cuCtxDestroy(CUcontext ctx) { return destroy(driver().cuCtxDestroy, ctx); }

SPILLWAY_EXPORT CUresult cuCtxDestroy_v2(CUcontext ctx) {
  return destroy(driver().cuCtxDestroy_v2, ctx);
}

SPILLWAY_EXPORT CUresult cuCtxAttach(CUcontext* pctx, unsigned int flags) {
  return call_that_may_end([&] { return driver().cuCtxAttach(pctx, flags); },
                           [&]() -> CUcontext {
                             attachments().insert(*pctx);
                             return nullptr;
                           });
}

/// A detach that matches no attach destroys the context.
SPILLWAY_EXPORT CUresult cuCtxDetach(CUcontext ctx) {
  return call_that_may_end([&] { return driver().cuCtxDetach(ctx); },
                           [&] { return attachments().extract(ctx).empty() ? ctx : nullptr; });
}

/// Waits for a release in progress, which couldn't otherwise tell that it was the last.
SPILLWAY_EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  std::shared_lock alive(context_lifetimes, std::defer_lock);
  if (Library::running() != nullptr) alive.lock();
  return driver().cuDevicePrimaryCtxRetain(pctx, dev);
}

SPILLWAY_EXPORT CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  return end_primary(driver().cuDevicePrimaryCtxRelease, dev, Ends::if_last);
}

SPILLWAY_EXPORT CUresult cuDevicePrimaryCtxRelease_v2(CUdevice dev) {
  return end_primary(driver().cuDevicePrimaryCtxRelease_v2, dev, Ends::if_last);
}

SPILLWAY_EXPORT CUresult cuDevicePrimaryCtxReset(CUdevice dev) {
  return end_primary(driver().cuDevicePrimaryCtxReset, dev, Ends::always);
}

SPILLWAY_EXPORT CUresult cuDevicePrimaryCtxReset_v2(CUdevice dev) {
  return end_primary(driver().cuDevicePrimaryCtxReset_v2, dev, Ends::always);
}

SPILLWAY_EXPORT CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned int Flags) {
  return note_peer(driver().cuCtxEnablePeerAccess(peerContext, Flags), peerContext, true);
}

SPILLWAY_EXPORT CUresult cuCtxDisablePeerAccess(CUcontext peerContext) {
  return note_peer(driver().cuCtxDisablePeerAccess(peerContext), peerContext, false);
}
