// The real driver's functions.
#pragma once

#include <atomic>
#include <string>

#include "interpose/driver/calls.h"
#include "interpose/driver/cuda_abi.h"
#include "pools/page_source.h"

namespace spillway {

/// The answer of a call that this driver lacks.
inline constexpr CUresult missing_call = CUDA_ERROR_NOT_FOUND;

template <class Signature>
struct DriverCall;

template <class... Parameters>
struct DriverCall<CUresult(Parameters...)> {
  CUresult operator()(Parameters... arguments) const {
    if (address == nullptr) return missing_call;
    return reinterpret_cast<CUresult (*)(Parameters...)>(address)(arguments...);
  }

  void* address = nullptr;
};

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SPILLWAY_DECLARE(name) DriverCall<decltype(::name)> name;
  SPILLWAY_HOOKED_CALLS(SPILLWAY_DECLARE)
  SPILLWAY_OTHER_CALLS(SPILLWAY_DECLARE)
#undef SPILLWAY_DECLARE

  static const Driver& find() noexcept;
  static inline std::atomic<const Driver*> found{nullptr};
};

/// Spillway never loads the driver. Until the program has, every call is missing.
inline const Driver& driver() noexcept {
  const Driver* found = Driver::found.load(std::memory_order_acquire);
  return found != nullptr ? *found : Driver::find();
}

/// Such as "CUDA_ERROR_INVALID_VALUE".
std::string error_name(CUresult result);

/// 0 if this driver doesn't know the attribute.
int device_attribute(CUdevice device, CUdevice_attribute attribute) noexcept;

static_assert(static_cast<int>(Status::ok) == CUDA_SUCCESS &&
              static_cast<int>(Status::invalid_value) == CUDA_ERROR_INVALID_VALUE &&
              static_cast<int>(Status::out_of_memory) == CUDA_ERROR_OUT_OF_MEMORY);

inline Status to_status(CUresult result) noexcept { return static_cast<Status>(result); }
inline CUresult to_result(Status status) noexcept { return static_cast<CUresult>(status); }

/// Makes `call` with `context` current, whichever is current now.
template <class Call>
CUresult in_context(CUcontext context, Call call) {
  CUcontext current = nullptr;
  if (driver().cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == context) return call();
  if (const CUresult pushed = driver().cuCtxPushCurrent_v2(context)) return pushed;
  const CUresult result = call();
  driver().cuCtxPopCurrent_v2(&current);
  return result;
}

}  // namespace spillway
