// Copies and sets, which show on a full device what memory is used. They are passed on unchanged.
#include "interpose/hooks/hook.h"

using namespace spillway;

namespace {

void use(auto pointer, size_t bytes) {
  if (bytes == 0) return;
  if constexpr (std::is_integral_v<decltype(pointer)>) {
    for_each_watching_log([&](UseLog& log) {
      log.add({.kind = UseEvent::Kind::range, .address = pointer, .size = bytes});
    });
  }
}

/// Each `see` takes the parameters of one family of calls, less the stream.
template <class To, class From>
requires(sizeof(From) == sizeof(Address)) void see(To to, From from, size_t bytes) {
  use(to, bytes);
  use(from, bytes);
}

void see(CUdeviceptr to, CUcontext /*its*/, CUdeviceptr from, CUcontext /*its*/, size_t bytes) {
  see(to, from, bytes);
}

template <class Element>
requires(sizeof(Element) < sizeof(Address)) void see(CUdeviceptr to, Element /*value*/,
                                                     size_t count) {
  use(to, count * sizeof(Element));
}

template <std::integral Element>
void see(CUdeviceptr to, size_t pitch, Element /*value*/, size_t /*width*/, size_t height) {
  use(to, pitch * height);
}

bool is_address(CUmemorytype type) {
  return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
}

void see(const CUDA_MEMCPY2D* copy) {
  if (is_address(copy->srcMemoryType))
    use(copy->srcDevice + copy->srcY * copy->srcPitch, copy->srcPitch * copy->Height);
  if (is_address(copy->dstMemoryType))
    use(copy->dstDevice + copy->dstY * copy->dstPitch, copy->dstPitch * copy->Height);
}

template <class Copy>
requires std::same_as<Copy, CUDA_MEMCPY3D> || std::same_as<Copy, CUDA_MEMCPY3D_PEER>
void see(const Copy* copy) {
  const auto use_slices = [&](CUdeviceptr base, size_t pitch, size_t height, size_t first) {
    const size_t slice = pitch * std::max(height, copy->Height);
    use(base + first * slice, copy->Depth * slice);
  };
  if (is_address(copy->srcMemoryType))
    use_slices(copy->srcDevice, copy->srcPitch, copy->srcHeight, copy->srcZ);
  if (is_address(copy->dstMemoryType))
    use_slices(copy->dstDevice, copy->dstPitch, copy->dstHeight, copy->dstZ);
}

void see(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUmemcpyAttributes* /*attributes*/) {
  see(to, from, bytes);
}

void see(CUdeviceptr* to, CUdeviceptr* from, size_t* bytes, size_t count, auto... /*attributes*/) {
  for (size_t at = 0; at < count; ++at) see(to[at], from[at], bytes[at]);
}

/// Lengths are in elements. Those are bytes unless the other side is an array, and then the copy
/// touches at least as much as is counted here.
void see(CUDA_MEMCPY3D_BATCH_OP* copy, unsigned long long /*flags*/) {
  const auto [width, height, depth] = copy->extent;
  for (const CUmemcpy3DOperand& side : {copy->src, copy->dst}) {
    if (side.type != CU_MEMCPY_OPERAND_TYPE_POINTER) continue;
    const auto& memory = side.op.ptr;
    use(memory.ptr,
        std::max(memory.rowLength, width) * std::max(memory.layerHeight, height) * depth);
  }
}

void see(size_t count, CUDA_MEMCPY3D_BATCH_OP* copies, auto... /*flags*/) {
  for (size_t at = 0; at < count; ++at) see(&copies[at], 0);
}

template <class... Arguments>
CUresult pass_on(const auto& real, Arguments... arguments) {
  const CUresult result = real(arguments...);
  if (UseLog::is_any_watching() && result == CUDA_SUCCESS && !Captures::any()) [[unlikely]] {
    constexpr size_t count = (size_t{!std::is_same_v<Arguments, CUstream>} + ...);
    [all = std::tuple(arguments...)]<size_t... at>(std::index_sequence<at...>) {
      see(std::get<at>(all)...);
    }
    (std::make_index_sequence<count>());
  }
  return result;
}

}  // namespace

#define SPILLWAY_PASS_ON(name) SPILLWAY_HOOK(name, pass_on);
SPILLWAY_COPIES_AND_SETS(SPILLWAY_PASS_ON)
