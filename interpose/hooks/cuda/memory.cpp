// Hooks for `cuMemAlloc`, `cuMemAllocPitch`, `cuMemFree` and `cuMemFreeAsync`. Invalid calls, and
// pointers that are not Spillway's, go to the driver, so that the program gets the driver's own
// answer.
#include "interpose/hooks/hook.h"
#include "interpose/process/locate.h"
#include "interpose/process/this_thread.h"

using namespace spillway;

namespace {

CUresult allocate(const auto& real, CUdeviceptr* pointer, size_t bytes) {
  const bool servable = pointer != nullptr && bytes > 0 && bytes <= sizing::largest_request;
  const ThreadContext* current = servable ? this_thread.current() : nullptr;
  if (current == nullptr) return real(pointer, bytes);
  return current->context->allocate(*current->account, bytes, *pointer);
}

/// Returns the pitch that the driver would choose, or 0 if the request may be invalid and should go
/// to the driver.
size_t pitch_for(const Device& device, size_t width, size_t height, unsigned element_size) {
  const auto alignment = static_cast<size_t>(
      device_attribute(device.ordinal(), CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT));
  if (element_size != 4 && element_size != 8 && element_size != 16) return 0;
  if (alignment == 0 || height == 0 || width > sizing::largest_request) return 0;
  const size_t pitch = round_up(width, alignment);
  return pitch <= sizing::largest_request / height ? pitch : 0;
}

CUresult allocate_pitched(const auto& real, CUdeviceptr* pointer, size_t* pitch, size_t width,
                          size_t height, unsigned element_size) {
  const ThreadContext* current =
      pointer != nullptr && pitch != nullptr ? this_thread.current() : nullptr;
  const size_t chosen =
      current != nullptr ? pitch_for(current->context->device(), width, height, element_size) : 0;
  if (chosen == 0) return real(pointer, pitch, width, height, element_size);
  const CUresult result = current->context->allocate(*current->account, chosen * height, *pointer);
  if (result == CUDA_SUCCESS) *pitch = chosen;
  return result;
}

/// Completes a free that the allocator has answered with `status`, and returns the result for the
/// program. A pointer outside Spillway's segments is freed by the driver. For a bad pointer inside
/// a segment the driver gets `invalid_address`, so that it returns its usual error and leaves the
/// segment alone.
CUresult finish_free(Library& library, Status status, const auto& real, CUdeviceptr pointer,
                     auto... stream) {
  if (status == Status::ok) [[likely]] {
    library.exports().prune(pointer);
  } else if (status == Status::not_ours) {
    return library.natives().release(NativeAllocations::Kind::pointer, pointer,
                                     CUstream{real.stream(stream)...},
                                     [&] { return real(pointer, stream...); });
  } else if (status == Status::no_such_block) {
    return real(invalid_address, stream...);
  }
  return to_result(status);
}

/// Offers the pointer to each device's allocator until one recognises it. See
/// `DeviceAllocator::free`.
Status free_after_waiting(Library& library, CUdeviceptr pointer) {
  Status status = Status::not_ours;
  library.registry().find_device([&](Device& device) {
    status = device.allocator().free(pointer);
    return status != Status::not_ours;
  });
  return status;
}

/// Frees a pointer that may be a stand-in, a block that Spillway has served in place of a
/// stream-ordered pool's. `cuMemFree` doesn't synchronize for such a block, because the program
/// must already know that its work has ended. During a capture the ordinary path is used: it
/// doesn't wait then either, and it asks the driver whether the capture allows the call.
[[gnu::noinline]] Status free_among_stand_ins(Library& library, CUdeviceptr pointer) {
  const std::optional<FoundBlock> found = locate(pointer);
  const auto stand_in = found ? library.stand_ins().take(pointer) : std::nullopt;
  const Status status = stand_in && !Captures::any() ? found->device->allocator().free_behind(
                                                           pointer, std::make_unique<PassedFence>())
                                                     : free_after_waiting(library, pointer);
  if (stand_in && status != Status::ok) library.stand_ins().add(pointer, *stand_in);
  return status;
}

CUresult free_now(Library& library, const auto& real, CUdeviceptr pointer) {
  this_thread.catch_up();
  if (Tensors::any()) [[unlikely]] {
    library.forget_cache_of_tensors(pointer, 1);
  }
  const Status status = library.stand_ins().any() ? free_among_stand_ins(library, pointer)
                                                  : free_after_waiting(library, pointer);
  return finish_free(library, status, real, pointer);
}

/// Returns the key under which a stream's pending frees are queued. The per-thread default stream
/// is identified by the thread's account.
StreamKey key_of(Library& library, CUstream stream, CUcontext context, DeviceAllocator& device) {
  const std::uint64_t id = stream == CU_STREAM_PER_THREAD
                               ? this_thread.account_id()
                               : library.cuda_streams().id_of(stream, context, device);
  const bool is_default = stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  return {id, id != 0 || is_default ? reinterpret_cast<Address>(context)
                                    : reinterpret_cast<Address>(stream)};
}

/// Hook for `cuMemFreeAsync`. The program may pass a block from `cuMemAlloc` or a stand-in, and the
/// driver would free the whole segment around it. So Spillway records an event in the stream, and
/// keeps the block as a pending free until that event has completed.
CUresult free_in_stream(Library& library, const auto& real, CUdeviceptr pointer, CUstream stream) {
  const std::optional<FoundBlock> found = locate(pointer);
  if (!found) return finish_free(library, Status::not_ours, real, pointer, stream);

  // A capturing stream may free only memory that a graph has allocated, so it gets an error here.
  Status status = Status::no_such_block;
  if (found->base == pointer && !is_capturing(real.stream(stream))) {
    std::shared_lock alive(context_lifetimes);
    CUcontext context = context_of(real.stream(stream));
    auto fence = std::make_unique<EventFence>(library.registry().events().of(context));
    const CUresult result = fence->record(real.stream(stream));
    alive.unlock();
    if (result != CUDA_SUCCESS) return result;
    DeviceAllocator& allocator = found->device->allocator();
    const StreamKey key = key_of(library, real.stream(stream), context, allocator);
    if (library.stand_ins().any()) library.stand_ins().take(pointer);
    status = allocator.free_behind(pointer, std::move(fence), key);
  }
  return finish_free(library, status, real, pointer, stream);
}

}  // namespace

SPILLWAY_HOOK(cuMemAlloc_v2, allocate);
SPILLWAY_HOOK(cuMemAllocPitch_v2, allocate_pitched);

// Frees are hooked in every loaded driver library. Spillway has to free its own blocks, whichever
// library the call comes through.
SPILLWAY_HOOK_IN_EVERY_DRIVER(cuMemFree_v2, WITH_LIBRARY(free_now));
SPILLWAY_HOOK_IN_EVERY_DRIVER(cuMemFreeAsync, WITH_LIBRARY(free_in_stream));
SPILLWAY_HOOK_IN_EVERY_DRIVER(cuMemFreeAsync_ptsz, WITH_LIBRARY(free_in_stream));
