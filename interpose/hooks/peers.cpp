// Peer access. A free has to wait for every context whose work can reach the block.
#include "interpose/hooks/hook.h"
#include "interpose/hooks/shortage.h"
#include "interpose/library.h"

using namespace spillway;

namespace {

/// The current context's work can reach the owner's memory, or no longer can.
CUresult note_peer(CUresult result, CUcontext owner, bool enabled) {
  Library* library = Library::running();
  if (result != CUDA_SUCCESS || library == nullptr) return result;
  const std::shared_lock alive(context_lifetimes);
  if (Context* context = library->registry().context_for(owner)) {
    CUcontext peer = library->registry().owner_of(current_context());
    context->pages().remove_peer(peer);
    if (enabled) context->pages().add_peer(peer);
  }
  return result;
}

CUresult enable(const auto& real, CUcontext owner, unsigned flags) {
  return note_peer(make_room_here_for(real, owner, flags), owner, true);
}

CUresult disable(const auto& real, CUcontext owner) {
  if (Library* library = Library::running()) library->registry().finish_deferred_frees(owner);
  return note_peer(real(owner), owner, false);
}

}  // namespace

SPILLWAY_HOOK(cuCtxEnablePeerAccess, enable);
SPILLWAY_HOOK(cuCtxDisablePeerAccess, disable);
