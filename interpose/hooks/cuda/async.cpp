// Hooks for stream-ordered allocation (`cuMemAllocAsync`, `cuMemAllocFromPoolAsync`) and for the
// program's memory pools. `cuMemFreeAsync` is hooked in memory.cpp.
//
// The program's own pool normally serves a request, and Spillway only counts the block. If the pool
// has no room, or under SPILLWAY_PLACEMENT=use, the request may get a stand-in: a block of
// Spillway's in place of the pool's.
#include "interpose/hooks/cuda/budgeted_call.h"
#include "interpose/hooks/cuda/out_of_memory.h"

using namespace spillway;

namespace {

/// The stream and pool of a request, with the device and the account that it is charged to.
struct Target {
  CUstream stream = nullptr;
  CUmemoryPool pool = nullptr;  ///< Null means the device's current pool.
  CUcontext context = nullptr;
  std::uint64_t epoch = 0;   ///< The value of `handle_epoch` when this was looked up.
  Device* device = nullptr;  ///< Null unless the pool is one of a device's `DevicePools`.
  Account* account = nullptr;
};

/// Caches the thread's latest look-up, which saves the next request in that stream several locks.
constinit thread_local Target last_target;

Account& account_of(Library& library, CUstream stream, CUcontext context, Device& device) {
  return stream == CU_STREAM_PER_THREAD
             ? this_thread.account_on(device)
             : library.cuda_streams().open(stream, context, device.allocator());
}

/// Returns the device that owns `pool`, or null if the pool is unknown. A pool may belong to
/// another device than the stream's context does. A null `pool` means the current pool of the
/// context's device.
Device* device_of_pool(Library& library, CUmemoryPool pool, CUcontext context) {
  const std::optional<CUdevice> ordinal = device_of(context);
  Device* nearest = ordinal ? library.registry().device_for(*ordinal) : nullptr;
  if (nearest != nullptr) nearest->program_pools().begin_use();
  if (pool == nullptr) return nearest;
  return library.registry().find_device(
      [&](Device& each) { return each.program_pools().has(pool); });
}

/// Looks up the target of a request. Its `device` is null if the driver doesn't know the stream, or
/// if Spillway doesn't know the pool.
const Target& target_of(Library& library, CUstream stream, CUmemoryPool pool) {
  Target target{stream, pool, nullptr, handle_epoch};
  if (retry_once(driver().cuStreamGetCtx, stream, &target.context) != CUDA_SUCCESS) {
    return last_target = {};
  }
  const Target& last = last_target;
  if (last.stream == stream && last.pool == pool && last.context == target.context &&
      last.epoch == target.epoch && stream != CU_STREAM_PER_THREAD) {
    return last;
  }
  target.device = device_of_pool(library, pool, target.context);
  if (target.device != nullptr) {
    target.device->program_pools().begin_use();
    target.account = &account_of(library, stream, target.context, *target.device);
  }
  return last_target = target;
}

/// Counts a block from a pool that Spillway doesn't know, by asking the driver where the pointer
/// lies. The pool may be a host pool, whose blocks are not counted.
void count_by_pointer(Library& library, CUdeviceptr pointer, size_t bytes, CUstream stream) {
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  CUdevice ordinal = 0;
  std::array<void*, 2> answers{&type, &ordinal};
  retry_once(driver().cuPointerGetAttributes, 2, attributes.data(), answers.data(), pointer);
  Device* device = type == CU_MEMORYTYPE_DEVICE ? library.registry().device_for(ordinal) : nullptr;
  if (device == nullptr) return;
  device->program_pools().begin_use();
  // `begin_use` may just have registered this pool as the device's default pool, so the cached
  // target may be out of date.
  last_target = {};
  const NativeBlock block{&account_of(library, stream, context_of(stream), *device), bytes,
                          Call::async, library.call_sites().here()};
  library.natives().add(NativeAllocations::Kind::pointer, pointer,
                        {CountedBlock::count(device->allocator(), block)});
}

/// Remembers a block that the program's pool has served, so that its free can be counted.
void record(Library& library, CUdeviceptr pointer, CountedBlock counted, DevicePools& pools) {
  pools.note_allocation(round_up(counted.block().bytes, sizing::granule));
  library.natives().add(NativeAllocations::Kind::pointer, pointer,
                        {std::move(counted), nullptr, &pools});
}

/// Lets the allocator's slow path make the program's call, and undo it.
class PoolSource final : public StreamOrderedSource {
 public:
  PoolSource(const Target& target, CUmemoryPool pool, CUdeviceptr& pointer,
             std::function<CUresult()> call)
      : pools_(target.device->program_pools()),
        stream_(target.stream),
        is_exportable_(pools_.is_exportable(pool)),
        pointer_(pointer),
        call_(std::move(call)) {}

  Status allocate() override { return to_status(call_()); }
  bool accepts_stand_in() const noexcept override { return !is_exportable_; }
  Address address() const noexcept override { return pointer_; }
  size_t reusable() const noexcept override { return pools_.reusable_in(stream_); }

  bool undo() noexcept override {
    // Reset the estimate of what the stream can reuse to 0.
    pools_.note_allocation(unlimited);
    return driver().cuMemFreeAsync(pointer_, stream_) == CUDA_SUCCESS;
  }

  Status spill(size_t& /*device_bytes*/, std::string& why_not) override {
    why_not = is_exportable_ ? "its memory pool can be exported to other processes, so every block "
                               "has to come from that pool"
                             : "its stream and its memory pool are on different devices";
    return Status::out_of_memory;
  }

 private:
  DevicePools& pools_;
  CUstream stream_;
  bool is_exportable_;
  CUdeviceptr& pointer_;
  std::function<CUresult()> call_;
};

/// Serves a request through the allocator's slow path, from the program's pool or with a stand-in.
/// The stream's context must be current, because a stand-in comes from that context's memory.
[[gnu::noinline]] CUresult allocate_slowly(Library& library, const Target& target,
                                           CUdeviceptr& pointer, size_t bytes,
                                           std::function<CUresult()> call) {
  Device& device = *target.device;
  CUmemoryPool pool = target.pool != nullptr ? target.pool : device.program_pools().current();
  PoolSource source(target, pool, pointer, std::move(call));
  NativeBlock block{target.account, bytes, Call::async};
  CallStack stack;
  const StreamKey stream{target.account->id, reinterpret_cast<Address>(target.context)};
  const Outcome outcome = allocate_in_budget(library, device, source, block, stack, stream);
  // The outcome has an address only if the request has been given a stand-in.
  if (outcome.address != 0) pointer = outcome.address;
  return on_success(to_result(outcome.status), [&](Library& /*library*/) {
    if (outcome.address != 0) {
      library.stand_ins().add(pointer, {pool, bytes, library.registry().owner_of(target.context)});
    } else {
      record(library, pointer, {device.allocator(), block}, device.program_pools());
    }
    library.stand_ins().follow(pool);
  });
}

/// `rest` is the stream for `cuMemAllocAsync`, and the pool and stream for
/// `cuMemAllocFromPoolAsync`.
CUresult allocate(Library& library, const auto& real, CUdeviceptr* pointer, size_t bytes,
                  auto... rest) {
  const std::tuple arguments(rest...);
  CUstream stream = real.stream(std::get<CUstream>(arguments));
  CUmemoryPool pool = nullptr;
  if constexpr (sizeof...(rest) == 2) pool = std::get<CUmemoryPool>(arguments);
  const auto call = [&] { return real(pointer, bytes, rest...); };
  if (pointer == nullptr || bytes == 0 || bytes > sizing::largest_request ||
      (sizeof...(rest) == 2 && pool == nullptr) || must_bypass_budget()) {
    return call();
  }
  // A captured request only adds an allocation node to a graph. The memory is counted when the
  // graph is launched.
  if (Captures::any() && is_capturing(stream)) {
    library.graph_memory().note_allocation_node();
    return call();
  }

  const Target target = target_of(library, stream, pool);
  if (target.device == nullptr) {
    return on_success(
        call_with_oom_retry_here(real, pointer, bytes, rest...),
        [&](Library& /*library*/) { count_by_pointer(library, *pointer, bytes, stream); });
  }
  if (goes_straight_to_driver(library, *target.device)) [[likely]] {
    if (const CUresult result = call(); result != CUDA_ERROR_OUT_OF_MEMORY) [[likely]] {
      return on_success(result, [&](Library& /*library*/) {
        const NativeBlock block{target.account, bytes, Call::async, library.call_sites().here(), 0,
                                *pointer};
        record(library, *pointer, CountedBlock::count(target.device->allocator(), block),
               target.device->program_pools());
      });
    }
  }
  return in_context(target.context, [&] {
    return guarded([&] { return allocate_slowly(library, target, *pointer, bytes, call); });
  });
}

CUresult create_pool(const auto& real, CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return on_success(real(pool, properties), [&](Library& library) {
    if (properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED) {
      return;
    }
    if (Device* device = library.registry().device_for(properties->location.id)) {
      device->program_pools().add(*pool, properties->handleTypes != CU_MEM_HANDLE_TYPE_NONE);
    }
  });
}

CUresult destroy_pool(Library& library, const auto& real, CUmemoryPool pool) {
  Device* device =
      library.registry().find_device([&](Device& each) { return each.program_pools().has(pool); });
  if (device == nullptr) return real(pool);
  DevicePools& pools = device->program_pools();
  const bool exportable = pools.is_exportable(pool);
  // Forget the pool before the driver destroys it, so that no other thread queries a dead handle.
  pools.remove(pool);
  ++handle_epoch;
  const CUresult result = real(pool);
  result == CUDA_SUCCESS ? library.stand_ins().forget(pool) : pools.add(pool, exportable);
  return result;
}

CUresult get_attribute(const auto& real, CUmemoryPool pool, CUmemPool_attribute attribute,
                       void* value) {
  return on_success(real(pool, attribute, value), [&](Library& library) {
    if (attribute >= CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT &&
        attribute <= CU_MEMPOOL_ATTR_USED_MEM_HIGH) {
      library.stand_ins().correct(pool, attribute, *static_cast<cuuint64_t*>(value));
    }
  });
}

CUresult set_attribute(const auto& real, CUmemoryPool pool, CUmemPool_attribute attribute,
                       void* value) {
  return on_success(real(pool, attribute, value),
                    [&](Library& library) { library.stand_ins().reset(pool, attribute); });
}

/// Lets the device `peer` access the managed segments of the device that owns `pool`.
void share_with_peer(Registry& registry, CUmemoryPool pool, CUdevice peer) {
  Device* owner =
      registry.find_device([&](Device& each) { return each.program_pools().has(pool); });
  // Spillway knows a default pool only once it has been used, so ask the driver for each device's
  // default pool. The loop ends at the first ordinal that the driver rejects.
  for (CUdevice ordinal = 0; owner == nullptr; ++ordinal) {
    CUmemoryPool default_pool = nullptr;
    if (retry_once(driver().cuDeviceGetDefaultMemPool, &default_pool, ordinal) != CUDA_SUCCESS)
      return;
    if (default_pool == pool) owner = registry.device_for(ordinal);
  }
  if (owner->ordinal() == peer) return;
  const std::shared_lock alive(context_lifetimes);
  owner->managed_segments().add_peer(peer);
}

/// Hook for `cuMemPoolSetAccess`. The driver's grant doesn't cover the pool's stand-ins, because
/// they don't really belong to the pool. So Spillway extends the access to them.
CUresult set_access(const auto& real, CUmemoryPool pool, const CUmemAccessDesc* grants,
                    size_t count) {
  return on_success(real(pool, grants, count), [&](Library& library) {
    for (const auto& [location, access] : std::span(grants, count)) {
      if (location.type == CU_MEM_LOCATION_TYPE_DEVICE && access != CU_MEM_ACCESS_FLAGS_PROT_NONE) {
        share_with_peer(library.registry(), pool, location.id);
      }
    }
  });
}

}  // namespace

SPILLWAY_HOOK(cuMemAllocAsync, WITH_LIBRARY(allocate));
SPILLWAY_HOOK(cuMemAllocAsync_ptsz, WITH_LIBRARY(allocate));
SPILLWAY_HOOK(cuMemAllocFromPoolAsync, WITH_LIBRARY(allocate));
SPILLWAY_HOOK(cuMemAllocFromPoolAsync_ptsz, WITH_LIBRARY(allocate));
SPILLWAY_HOOK(cuMemPoolCreate, create_pool);
SPILLWAY_HOOK(cuMemPoolDestroy, WITH_LIBRARY(destroy_pool));
SPILLWAY_HOOK(cuMemPoolGetAttribute, get_attribute);
SPILLWAY_HOOK(cuMemPoolSetAttribute, set_attribute);
SPILLWAY_HOOK(cuMemPoolSetAccess, set_access);
