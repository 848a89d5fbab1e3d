// How Spillway calls the real CUDA driver, bypassing its own hooks: `driver().cuMemAlloc_v2(...)`.
// Spillway doesn't link libcuda, so the calls go through pointers that loader/redirect.cpp fills
// in. Helpers for common queries follow.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <string_view>

#include "interpose/driver/calls.h"
#include "interpose/driver/cuda_abi.h"
#include "pools/core/backend.h"

namespace spillway {

/// What a `DriverCall` returns if the loaded driver doesn't have the function.
inline constexpr CUresult missing_call = CUDA_ERROR_NOT_FOUND;

/// Counts the driver calls that have returned a sticky error: one that a kernel's fault leaves in
/// its context, so that every later call there fails too. When the count changes, the allocator
/// checks its context before it serves a cached block, since the driver would fail that request.
inline constinit std::atomic<std::uint64_t> faults_seen{0};

/// Counts the error in `faults_seen` if it is sticky, and returns it.
[[gnu::cold]] CUresult note_error(CUresult error) noexcept;

/// A callable pointer to one function of the driver. `address` is null if the driver lacks it.
template <class Signature>
struct DriverCall;

template <class... Parameters>
struct DriverCall<CUresult(Parameters...)> {
  CUresult operator()(Parameters... arguments) const {
    if (address == nullptr) return missing_call;
    const CUresult result = reinterpret_cast<CUresult (*)(Parameters...)>(address)(arguments...);
    return result == CUDA_SUCCESS ? result : note_error(result);
  }

  /// Returns the stream that `handle` means in this call. A null handle means the per-thread
  /// default stream in a `_ptsz` call, and the legacy default stream in any other.
  CUstream stream(CUstream handle) const noexcept {
    if (handle != nullptr) return handle;
    return std::string_view(name).ends_with("_ptsz") ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  }

  const char* name = nullptr;
  void* address = nullptr;
};

/// The functions of one driver library, with a member for each call that calls.h lists.
struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SPILLWAY_DECLARE(name) DriverCall<decltype(::name)> name{#name};
  SPILLWAY_HOOKED_CALLS(SPILLWAY_DECLARE)
  SPILLWAY_OTHER_CALLS(SPILLWAY_DECLARE)
#undef SPILLWAY_DECLARE
};

inline constexpr Driver no_driver;
inline constinit std::atomic<const Driver*> active_driver{&no_driver};

/// Returns the functions of the driver library that Spillway serves (see driver_libraries.h). Until
/// the program has used a driver, every function returns `missing_call`.
inline const Driver& driver() noexcept { return *active_driver.load(std::memory_order_acquire); }

/// Returns the error's name, such as "CUDA_ERROR_INVALID_VALUE".
std::string error_name(CUresult result);

/// Returns the attribute's value, or 0 if the query fails, as it does on a driver that is too old
/// to know the attribute.
int device_attribute(CUdevice device, CUdevice_attribute attribute) noexcept;

inline bool has_hardware_decompression(CUdevice device) noexcept {
  return device_attribute(device, CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK) != 0;
}

inline CUmemAccessDesc full_access_for(CUdevice device) noexcept {
  return {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

static_assert(static_cast<int>(Status::ok) == CUDA_SUCCESS &&
              static_cast<int>(Status::out_of_memory) == CUDA_ERROR_OUT_OF_MEMORY);

inline Status to_status(CUresult result) noexcept { return static_cast<Status>(result); }
inline CUresult to_result(Status status) noexcept { return static_cast<CUresult>(status); }

/// Makes a driver call, and repeats it once if it fails. Use this where a failure can't be reported
/// to the program, and would leak a segment or leave Spillway's records wrong. A call that fails
/// twice is taken to be failing permanently, as after a kernel's fault.
template <class Call, class... Arguments>
CUresult retry_once(const Call& call, Arguments... arguments) {
  const CUresult result = call(arguments...);
  return result == CUDA_SUCCESS ? result : call(arguments...);
}

/// Set while this thread is inside `ask_true_size`. A forwarding driver passes `cuDeviceTotalMem`
/// on to the real driver, which is hooked too. That inner hook checks this flag, and doesn't apply
/// the device limit or SPILLWAY_OVERSUBSCRIBE to the answer.
inline constinit thread_local bool is_asking_true_size = false;

/// Calls `total_memory`, a driver's `cuDeviceTotalMem`, to get the device's physical size.
inline CUresult ask_true_size(const auto& total_memory, size_t* bytes, CUdevice device) {
  is_asking_true_size = true;
  const CUresult result = total_memory(bytes, device);
  is_asking_true_size = false;
  return result;
}

/// Returns the calling thread's current context, or null if it has none.
CUcontext current_context() noexcept;

/// Returns the context that owns `stream`. If the driver rejects the stream, this returns the
/// current context, and leaves the program's own call to report the bad handle.
CUcontext context_of(CUstream stream) noexcept;

/// Runs `call` with `context` current, and then restores the previous context. Returns the result
/// of `call`, or the error if `context` couldn't be made current.
template <class Call>
CUresult in_context(CUcontext context, Call call) {
  if (current_context() == context) return call();
  if (const CUresult pushed = retry_once(driver().cuCtxPushCurrent_v2, context)) return pushed;
  const CUresult result = call();
  retry_once(driver().cuCtxPopCurrent_v2, &context);
  return result;
}

/// These return the device of a context, or nothing if the context is null or no longer valid.
std::optional<CUdevice> device_of(CUcontext context) noexcept;
inline std::optional<CUdevice> current_device() noexcept { return device_of(current_context()); }

}  // namespace spillway
