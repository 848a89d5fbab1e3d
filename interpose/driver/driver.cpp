#include "interpose/driver/driver.h"

namespace spillway {

std::string error_name(CUresult result) {
  const char* name = nullptr;
  if (driver().cuGetErrorName(result, &name) == CUDA_SUCCESS) return name;
  return "CUDA error " + std::to_string(result);
}

int device_attribute(CUdevice device, CUdevice_attribute attribute) noexcept {
  int value = 0;
  return retry_once(driver().cuDeviceGetAttribute, &value, attribute, device) == CUDA_SUCCESS
             ? value
             : 0;
}

CUcontext current_context() noexcept {
  CUcontext context = nullptr;
  return retry_once(driver().cuCtxGetCurrent, &context) == CUDA_SUCCESS ? context : nullptr;
}

CUcontext context_of(CUstream stream) noexcept {
  CUcontext context = nullptr;
  const CUresult result = retry_once(driver().cuStreamGetCtx, stream, &context);
  return result == CUDA_SUCCESS ? context : current_context();
}

std::optional<CUdevice> device_of(CUcontext context) noexcept {
  CUdevice device = 0;
  const auto ask = [&] { return retry_once(driver().cuCtxGetDevice, &device); };
  if (context == nullptr || in_context(context, ask) != CUDA_SUCCESS) return std::nullopt;
  return device;
}

}  // namespace spillway
