// Legacy IPC. An exported mapping moves into a memory file, which the importer opens through /proc.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "tests/sim/memory.h"
#include "tests/sim/work.h"

using namespace sim;

namespace {

struct Handle {
  std::uint64_t mark = 0x53494D4355444121;
  std::uint64_t id = 0;
  size_t file_size = 0;
  size_t offset = 0;
  size_t size = 0;
  int pid = 0;
  int file = 0;
};
static_assert(sizeof(Handle) <= sizeof(CUipcMemHandle));

void map_file(const Mapping& mapping, int file) {
  require(mmap(bytes_at(mapping.base), mapping.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
               file, 0) != MAP_FAILED,
          CUDA_ERROR_MAP_FAILED);
}

void share(Mapping& mapping) {
  if (mapping.shared_file >= 0) return;
  mapping.shared_file = memfd_create("simcuda", MFD_CLOEXEC);
  require(write(mapping.shared_file, bytes_at(mapping.base), mapping.size) ==
              static_cast<ssize_t>(mapping.size),
          CUDA_ERROR_MAP_FAILED);
  map_file(mapping, mapping.shared_file);
}

CUdeviceptr import(const CUipcMemHandle& opaque) {
  Handle handle;
  std::memcpy(static_cast<void*>(&handle), &opaque, sizeof handle);
  require(handle.mark == Handle{}.mark);
  require(handle.pid != getpid(), CUDA_ERROR_INVALID_CONTEXT);
  const std::uint64_t id = handle.id ^ static_cast<std::uint64_t>(handle.pid) << 40;
  for (auto& [base, allocation] : allocations()) {
    if (allocation.id != id) continue;
    ++allocation.references;
    return base;
  }
  Context& context = current_context().owner();
  const auto mapping = std::make_shared<Mapping>(handle.file_size);
  const std::string path =
      "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.file);
  mapping->shared_file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  map_file(*mapping, mapping->shared_file);
  const CUdeviceptr base = mapping->base + handle.offset;
  allocations()[base] = {base, handle.size,   Allocation::Kind::imported, &context, mapping,
                         id,   context.device};
  return base;
}

}  // namespace

// An interior pointer yields the handle of its whole allocation.
SIM_CALL(cuIpcGetMemHandle, 4010, (CUipcMemHandle * opaque, CUdeviceptr address), {
  const Allocation* allocation = allocation_around(address);
  require(opaque != nullptr && allocation != nullptr &&
          allocation->kind == Allocation::Kind::device);
  Mapping& mapping = *allocation->mapping;
  share(mapping);
  const Handle handle{.id = allocation->id,
                      .file_size = mapping.size,
                      .offset = allocation->base - mapping.base,
                      .size = allocation->size,
                      .pid = getpid(),
                      .file = mapping.shared_file};
  *opaque = {};
  std::memcpy(opaque, &handle, sizeof handle);
});

SIM_CALL(cuIpcOpenMemHandle, 4010, (CUdeviceptr * base, CUipcMemHandle handle, unsigned /*flags*/),
         { *base = import(handle); });
SIM_CALL(cuIpcOpenMemHandle_v2, 11000,
         (CUdeviceptr * base, CUipcMemHandle handle, unsigned /*flags*/),
         { *base = import(handle); });

SIM_CALL(cuIpcCloseMemHandle, 4010, (CUdeviceptr base), {
  finish(all_work(current_context()));
  Allocation* allocation = allocation_around(base);
  require(allocation != nullptr && allocation->base == base &&
          allocation->kind == Allocation::Kind::imported);
  if (--allocation->references == 0) deallocate(base, allocation->id);
});
