// Hooks for pointer attributes and `cuMemGetAddressRange`. The driver knows only Spillway's
// segments, and would describe a whole segment. These hooks correct its answers so that they
// describe the block that the program allocated.
#include <cstring>

#include "interpose/hooks/hook.h"
#include "interpose/process/locate.h"

using namespace spillway;

namespace {

/// Tag bits for CU_POINTER_ATTRIBUTE_BUFFER_ID. The driver numbers its own buffers from 1, so ids
/// with the top bit set can't collide with the driver's.
constexpr std::uint64_t our_ids = std::uint64_t{1} << 63;
constexpr std::uint64_t imported_ids = std::uint64_t{1} << 62;

template <class T>
void put(void* answer, T value) {
  if (answer != nullptr)
    std::memcpy(answer, &value, sizeof(T));  // NOLINT(bugprone-sizeof-expression)
}

/// Overwrites a boolean answer. cuda.h doesn't say how wide a boolean attribute is, so this writes
/// only one byte. That is enough because the driver has already written the whole value, and x86-64
/// and aarch64 are both little-endian.
void put_boolean(void* answer, bool value) { put(answer, value); }

CudaContext& context_of(const Location& block) { return *static_cast<CudaContext*>(block.context); }

enum class Description : std::uint8_t { managed, device, host };

/// Returns the kind of memory that a spilled block claims to be, which follows from what the block
/// can do. Movable memory is "managed", as it can be advised and prefetched but not exported.
/// Pinned memory is "host". Two callers fail when they are told "managed", and get another answer.
Description description_of(const Location& spilled) {
  if (!tier_of(spilled.segment).splits) return Description::host;
  switch (Library::running()->callers().identify()) {
    // CuPy would export managed memory as kDLCUDAManaged, which PyTorch refuses to import.
    case Caller::cupy_dlpack:
      return Description::device;
    // ncclCommRegister skips host memory, but mistakes any other memory that it can't export for
    // virtual memory (`cuMemCreate`).
    case Caller::nccl:
      return Description::host;
    default:
      return Description::managed;
  }
}

/// What Spillway knows about an address and the driver doesn't. The address may lie in one of
/// Spillway's segments (`own_`), in a slice imported by IPC, or in a mapping of a `cuMemCreate`
/// handle that has spilled (`mapping_`). For any other address, the driver's answers are left
/// alone.
class Pointer {
 public:
  explicit Pointer(CUdeviceptr address) : address_(address), own_(locate(address)) {
    if (own_) {
      base_ = own_->base;
      size_ = own_->size;
      id_ = our_ids | static_cast<std::uint64_t>(own_->device->ordinal()) << 52 | own_->id;
    } else if (Library* library = Library::running()) {
      if (const std::optional<Import> slice = library->imports().slice_around(address)) {
        base_ = slice->base;
        size_ = slice->size;
        id_ = our_ids | imported_ids | slice->id;
      } else if (library->physical().has_spilled()) {
        mapping_ = library->physical().mapping_around(address);
      }
    }
  }

  bool is_block() const { return size_ > 0; }
  bool is_spilled() const { return is_block() && own_ && own_->traits.movable; }

  bool is_spilled_handle() const { return mapping_.memory && mapping_.memory->host_bytes > 0; }

  /// Returns the address to pass to the driver in place of the program's.
  ///
  /// A gap between blocks becomes `invalid_address`, so that the driver treats it as unallocated.
  /// So does a spilled block: the driver then gives blank answers, which `correct` fills in. A
  /// handle that is split between device and host is queried at its device part.
  CUdeviceptr for_the_driver() const {
    if (is_spilled_handle() && mapping_.memory->is_split()) return mapping_.base;
    return own_ && (!is_block() || own_->traits.movable) ? invalid_address : address_;
  }

  void put_range(CUdeviceptr* base, size_t* size) const {
    if (is_spilled_handle()) return add_host_part(size);
    if (!is_block()) return;
    put(base, base_);
    put(size, size_);
  }

  /// Overwrites the driver's `answer` where it doesn't describe the program's block.
  void correct(CUpointer_attribute attribute, void* answer) const {
    if (is_spilled_handle()) describe_spilled_handle(attribute, answer);
    if (!is_block()) return;
    if (attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE && own_) {
      if (CUmemoryPool pool = Library::running()->stand_ins().pool_of(base_)) put(answer, pool);
    }
    if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) put(answer, base_);
    if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE) put(answer, size_);
    if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) put(answer, id_);
    if (attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && own_)
      put_boolean(answer, own_->synchronous);
    if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT && own_ && !own_->stream_ordered &&
        (is_spilled() || own_->is_async_or_mapped()))
      put(answer, context_of(*own_).handle());
    if (is_spilled()) describe_spilled(attribute, answer);
  }

 private:
  /// Extends a size that covers only a split handle's device part to the whole mapping. The driver
  /// may instead have given the size of the whole address reservation, which is left alone.
  void add_host_part(void* size) const {
    size_t seen = 0;
    if (size != nullptr) std::memcpy(&seen, size, sizeof seen);
    if (seen == mapping_.memory->device_bytes()) put(size, mapping_.size);
  }

  /// A spilled handle claims to be device memory. Only NCCL is told that it is host memory, for the
  /// reason given in `description_of`.
  void describe_spilled_handle(CUpointer_attribute attribute, void* answer) const {
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return put(answer, Library::running()->callers().identify() == Caller::nccl
                               ? CU_MEMORYTYPE_HOST
                               : CU_MEMORYTYPE_DEVICE);
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return put(answer, mapping_.memory->device());
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return put(answer, address_);
      case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        return put_boolean(answer, false);
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        return add_host_part(answer);
      default:
        return;
    }
  }

  void describe_spilled(CUpointer_attribute attribute, void* answer) const {
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return put(answer, description_of(*own_) == Description::host ? CU_MEMORYTYPE_HOST
                                                                      : CU_MEMORYTYPE_DEVICE);
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return put(answer, address_);
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return put_boolean(answer, description_of(*own_) == Description::managed);
      case CU_POINTER_ATTRIBUTE_MAPPED:
        return put_boolean(answer, true);
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return put(answer, own_->device->ordinal());
      case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
        return put(answer, CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE);
      case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        return put(answer, own_->segment.base);
      case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        return put(answer, own_->segment.size);
      case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
        return put(answer, id_);
      default:
        return;
    }
  }

  CUdeviceptr address_;
  std::optional<FoundBlock> own_;
  PhysicalMemory::Mapping mapping_;
  CUdeviceptr base_ = 0;
  size_t size_ = 0;
  std::uint64_t id_ = 0;
};

CUresult address_range(const auto& real, CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  const Pointer pointer(address);
  // A spilled block's range doesn't come from the driver, but the call must still fail if no
  // context is current. `cuCtxGetDevice` checks that.
  CUdevice current = 0;
  const CUresult result = pointer.is_spilled() ? driver().cuCtxGetDevice(&current)
                                               : real(base, size, pointer.for_the_driver());
  if (result == CUDA_SUCCESS) pointer.put_range(base, size);
  return result;
}

CUresult get_attribute(const auto& real, void* answer, CUpointer_attribute attribute,
                       CUdeviceptr address) {
  const Pointer pointer(address);
  // `cuPointerGetAttribute` fails for an unknown address, while `cuPointerGetAttributes` succeeds
  // with blank answers. So a spilled block gets its blank answer from the second.
  const bool blank =
      pointer.is_spilled() && answer != nullptr && attribute != CU_POINTER_ATTRIBUTE_P2P_TOKENS;
  const CUresult result =
      blank ? driver().cuPointerGetAttributes(1, &attribute, &answer, invalid_address)
            : real(answer, attribute, pointer.for_the_driver());
  if (result == CUDA_SUCCESS) pointer.correct(attribute, answer);
  return result;
}

CUresult get_attributes(const auto& real, unsigned count, CUpointer_attribute* attributes,
                        void** answers, CUdeviceptr address) {
  const Pointer pointer(address);
  const CUresult result = real(count, attributes, answers, pointer.for_the_driver());
  for (unsigned at = 0; result == CUDA_SUCCESS && at < count; ++at) {
    pointer.correct(attributes[at], answers[at]);
  }
  return result;
}

/// Sets SYNC_MEMOPS on the block's whole context, because the driver doesn't offer the pointer
/// attribute for the memory of the async and mapped pools.
CUresult set_flag_of_context(const FoundBlock& block) {
  const CUresult result = context_of(block).make_copies_synchronous();
  if (result == CUDA_SUCCESS) return result;
  WARN_ONCE(
      "setting CU_POINTER_ATTRIBUTE_SYNC_MEMOPS on the memory of SPILLWAY_POOL=async or mapped "
      "needs cuCtxSetFlags (added in CUDA 12.1), which returned %s; set SPILLWAY_POOL=adaptive, "
      "which doesn't need that call",
      error_name(result).c_str());
  return result == missing_call ? CUDA_ERROR_NOT_SUPPORTED : result;
}

CUresult set_attribute(const auto& real, const void* value, CUpointer_attribute attribute,
                       CUdeviceptr address) {
  const std::optional<FoundBlock> block = locate(address);
  if (!block || value == nullptr || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) {
    return real(value, attribute, address);
  }
  if (block->size == 0) return real(value, attribute, invalid_address);

  // The driver keeps this flag for a whole segment. So it is never cleared on a shared segment,
  // where another block may need it. An error for spilled memory is ignored, because the driver
  // doesn't know every kind of spilled memory.
  const bool wanted = *static_cast<const unsigned char*>(value) != 0;
  CUresult result = CUDA_SUCCESS;
  if (block->is_async_or_mapped()) {
    if (wanted) result = set_flag_of_context(*block);
  } else if (wanted || !block->shared) {
    result = real(value, attribute, address);
  }
  if (result != CUDA_SUCCESS && !block->traits.movable) return result;
  set_synchronous(block->device->allocator().arena(), *block, wanted);
  return CUDA_SUCCESS;
}

}  // namespace

SPILLWAY_HOOK(cuMemGetAddressRange_v2, address_range);
SPILLWAY_HOOK(cuPointerGetAttribute, get_attribute);
SPILLWAY_HOOK(cuPointerGetAttributes, get_attributes);
SPILLWAY_HOOK(cuPointerSetAttribute, set_attribute);
