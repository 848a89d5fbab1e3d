// Hooks for the `cuMemcpy*` and `cuMemset*` calls. Each call goes to the driver unchanged. While a
// device is so full that its uses are being watched, the ranges that the call touches are added to
// the use log, from which Spillway learns which memory is hot.
#include <bit>

#include "interpose/hooks/hook.h"

using namespace spillway;

namespace {

/// Adds a range to the use log of each watched device. A host pointer, which is not of an integer
/// type as `CUdeviceptr` is, is ignored.
void log_range(auto pointer, size_t bytes) {
  if (bytes == 0) return;
  if constexpr (std::is_integral_v<decltype(pointer)>) {
    for_each_watching_log([&](UseLog& log) {
      log.add({.kind = UseEvent::Kind::range, .address = pointer, .size = bytes});
    });
  }
}

/// Each overload of `log_operands` takes the parameters of one family of calls, without the stream.
/// This one is for linear copies. The size of the second parameter tells a copy from a set.
template <class To, class From>
requires(sizeof(From) == sizeof(Address)) void log_operands(To to, From from, size_t bytes) {
  log_range(to, bytes);
  log_range(from, bytes);
}

/// `cuMemcpyPeer`.
void log_operands(CUdeviceptr to, CUcontext /*to_context*/, CUdeviceptr from,
                  CUcontext /*from_context*/, size_t bytes) {
  log_operands(to, from, bytes);
}

/// `cuMemsetD8`, `cuMemsetD16` and `cuMemsetD32`.
template <class Element>
requires(sizeof(Element) < sizeof(Address)) void log_operands(CUdeviceptr to, Element /*value*/,
                                                              size_t count) {
  log_range(to, count * sizeof(Element));
}

/// The two-dimensional sets, such as `cuMemsetD2D8`.
template <std::integral Element>
void log_operands(CUdeviceptr to, size_t pitch, Element /*value*/, size_t /*width*/,
                  size_t height) {
  log_range(to, pitch * height);
}

bool is_address(CUmemorytype type) {
  return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
}

void log_operands(const CUDA_MEMCPY2D* copy) {
  if (is_address(copy->srcMemoryType))
    log_range(copy->srcDevice + copy->srcY * copy->srcPitch, copy->srcPitch * copy->Height);
  if (is_address(copy->dstMemoryType))
    log_range(copy->dstDevice + copy->dstY * copy->dstPitch, copy->dstPitch * copy->Height);
}

template <class Copy>
requires std::same_as<Copy, CUDA_MEMCPY3D> || std::same_as<Copy, CUDA_MEMCPY3D_PEER>
void log_operands(const Copy* copy) {
  const auto log_slices = [&](CUdeviceptr base, size_t pitch, size_t height, size_t first) {
    const size_t slice = pitch * std::max(height, copy->Height);
    log_range(base + first * slice, copy->Depth * slice);
  };
  if (is_address(copy->srcMemoryType))
    log_slices(copy->srcDevice, copy->srcPitch, copy->srcHeight, copy->srcZ);
  if (is_address(copy->dstMemoryType))
    log_slices(copy->dstDevice, copy->dstPitch, copy->dstHeight, copy->dstZ);
}

void log_operands(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                  CUmemcpyAttributes* /*attributes*/) {
  log_operands(to, from, bytes);
}

/// `cuMemcpyBatchAsync`.
void log_operands(CUdeviceptr* to, CUdeviceptr* from, size_t* bytes, size_t count,
                  auto... /*attributes*/) {
  for (size_t at = 0; at < count; ++at) log_operands(to[at], from[at], bytes[at]);
}

/// One copy of `cuMemcpy3DBatchAsync`. Its lengths are in elements. An element is a byte unless the
/// other operand is an array, so the copy touches at least as much as is logged here.
void log_operands(CUDA_MEMCPY3D_BATCH_OP* copy, unsigned long long /*flags*/) {
  const auto [width, height, depth] = copy->extent;
  for (const CUmemcpy3DOperand& side : {copy->src, copy->dst}) {
    if (side.type != CU_MEMCPY_OPERAND_TYPE_POINTER) continue;
    const auto& memory = side.op.ptr;
    log_range(memory.ptr,
              std::max(memory.rowLength, width) * std::max(memory.layerHeight, height) * depth);
  }
}

void log_operands(size_t count, CUDA_MEMCPY3D_BATCH_OP* copies, auto... /*flags*/) {
  for (size_t at = 0; at < count; ++at) log_operands(&copies[at], 0);
}

/// Logs a large linear copy into a device, whether or not that device is watched. Weights are
/// loaded long before the first spill. PyTorch's copies are left out, as its tensors say more.
template <class From>
requires(sizeof(From) ==
         sizeof(Address)) void log_upload(CUdeviceptr to, From from, size_t bytes,
                                          std::same_as<CUstream> auto... /*stream*/) {
  if (bytes < Uploads::smallest || Tensors::any()) return;
  for_each_device([&](Device& device) {
    device.uses().log.add({.kind = UseEvent::Kind::upload,
                           .address = to,
                           .size = bytes,
                           .serial = std::bit_cast<Address>(from)});
  });
}

template <class... Arguments>
CUresult pass_on(const auto& real, Arguments... arguments) {
  const CUresult result = real(arguments...);
  Activity::note_work();
  if constexpr (requires { log_upload(arguments...); }) {
    if (result == CUDA_SUCCESS) log_upload(arguments...);
  }
  if (UseLog::is_any_watching() && result == CUDA_SUCCESS && !Captures::any()) [[unlikely]] {
    // Drop the stream, which is the last argument of the calls that take one.
    constexpr size_t count = (size_t{!std::is_same_v<Arguments, CUstream>} + ...);
    [all = std::tuple(arguments...)]<size_t... at>(std::index_sequence<at...>) {
      log_operands(std::get<at>(all)...);
    }
    (std::make_index_sequence<count>());
  }
  return result;
}

}  // namespace

#define SPILLWAY_PASS_ON(name) SPILLWAY_HOOK(name, pass_on);
SPILLWAY_COPIES_AND_SETS(SPILLWAY_PASS_ON)
