// Hooks that track peer access between contexts. A free has to wait for the work of every context
// that can reach the block, so each context keeps a list of its peers.
#include "interpose/hooks/cuda/out_of_memory.h"
#include "interpose/hooks/hook.h"

using namespace spillway;

namespace {

/// Records that the current context has gained or lost access to the memory of the context `owner`.
/// Enabling also grants access to the memory that `cuCtxEnablePeerAccess` doesn't cover, such as
/// that of the async and mapped pools, and returns the error if that fails.
CUresult note_peer(Registry& registry, CUcontext owner, bool enabled) {
  const std::shared_lock alive(context_lifetimes);
  Context* context = registry.context_for(owner);
  if (context == nullptr) return CUDA_SUCCESS;
  CUcontext peer = registry.owner_of(current_context());
  context->cuda().remove_peer(peer);
  if (!enabled) return CUDA_SUCCESS;
  if (const std::optional<CUdevice> device = device_of(peer)) {
    if (const CUresult result = context->grant_access(*device)) return result;
  }
  context->cuda().add_peer(peer);
  return CUDA_SUCCESS;
}

CUresult enable(Library& library, const auto& real, CUcontext owner, unsigned flags) {
  if (const CUresult result = call_with_oom_retry_here(real, owner, flags)) return result;
  const CUresult result = note_peer(library.registry(), owner, true);
  if (result == CUDA_SUCCESS) return result;
  retry_once(driver().cuCtxDisablePeerAccess, owner);
  log(LogLevel::warn,
      "cuCtxEnablePeerAccess failed, because granting the peer access to the memory of "
      "SPILLWAY_POOL=async or mapped returned %s; set SPILLWAY_POOL=adaptive, whose memory needs "
      "no separate grant",
      error_name(result).c_str());
  return result;
}

CUresult disable(Library& library, const auto& real, CUcontext owner) {
  // The program assumes that its earlier frees have waited for this peer's work.
  library.registry().finish_deferred_frees(owner);
  const CUresult result = real(owner);
  return result == CUDA_SUCCESS ? note_peer(library.registry(), owner, false) : result;
}

}  // namespace

SPILLWAY_HOOK(cuCtxEnablePeerAccess, WITH_LIBRARY(enable));
SPILLWAY_HOOK(cuCtxDisablePeerAccess, WITH_LIBRARY(disable));
