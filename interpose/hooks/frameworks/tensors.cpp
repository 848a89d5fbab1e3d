// The hook through which Spillway sees individual PyTorch tensors. PyTorch's caching allocator
// carves tensors out of large allocations, so the driver's hooks never see them. But it reports
// every tensor's allocation and free to PyTorch's profiler by calling
// `c10::reportMemoryUsageToProfiler`. That call crosses from one shared library to another, so
// Spillway can interpose it.
#include "interpose/callers/test_meter.h"
#include "interpose/hooks/hook.h"
#include "interpose/process/empty_cache.h"
#include "interpose/process/locate.h"
#include "report/stacks/elf_image.h"

#define REPORT_MEMORY_USAGE "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

using namespace spillway;

/// Mirrors the layout of `c10::Device`.
struct TorchDevice {
  static constexpr std::int8_t cuda = 1;
  std::int8_t type;
  std::int8_t index;
};

/// Spillway's definition of `c10::reportMemoryUsageToProfiler`. `bytes` is negative for a free, and
/// `reserved` is the total size of PyTorch's cache on the device. PyTorch holds its allocator's
/// lock during the call.
SPILLWAY_EXPORT void report_memory_usage(void* pointer, std::int64_t bytes, size_t allocated,
                                         size_t reserved,
                                         TorchDevice device) asm(REPORT_MEMORY_USAGE);

namespace {

using Report = decltype(report_memory_usage);

/// Returns the next definition of the function after Spillway's, normally PyTorch's own. If
/// Spillway was loaded after PyTorch, that is the last definition before Spillway's. It may be
/// null.
///
/// It searches the loaded modules' symbol tables directly. `dlsym(RTLD_NEXT)` wouldn't find the
/// function, because Python loads PyTorch with RTLD_LOCAL. `dlopen` could deadlock, because PyTorch
/// calls the hook with its allocator's lock held.
Report* find_next() noexcept {
  Report* next = nullptr;
  Report* previous = nullptr;
  bool is_past_ours = false;
  for_each_module([&](const dl_phdr_info& module) {
    const ElfImage image(module);
    for (const ElfImage::Symbol& symbol : image.symbols()) {
      if (!ElfImage::defines_function(symbol) ||
          std::strcmp(image.name_of(symbol), REPORT_MEMORY_USAGE) != 0) {
        continue;
      }
      auto* found = reinterpret_cast<Report*>(image.address_of(symbol));
      if (found == &report_memory_usage) {
        is_past_ours = true;
      } else {
        (is_past_ours ? next : previous) = found;
      }
    }
    return next == nullptr;
  });
  return next != nullptr ? next : previous;
}

/// Returns the allocation of PyTorch's cache that contains `address`: a block from `cudaMalloc`, or
/// one `cuMemMap` mapping of an expandable segment. Its size is 0 if there is neither.
Tensors::Piece piece_around(Address address) {
  if (const std::optional<FoundBlock> block = locate(address)) {
    const bool is_ordinary = !block->traits.movable && block->listed_as == PoolKind::unpooled;
    return {block->base, block->size, false,
            is_ordinary && block->device->placement() == Placement::automatic};
  }
  const PhysicalMemory::Mapping mapping = Library::running()->physical().mapping_around(address);
  return {mapping.base, mapping.size, true};
}

/// Records a tensor's allocation, or its free if `bytes` isn't positive. At each new peak of live
/// tensors, it also records how much memory is in use outside PyTorch's cache.
[[gnu::flatten]] void count(Library& library, int ordinal, Address address, std::int64_t bytes,
                            size_t reserved) {
  Device* device =
      library.registry().find_device([&](const Device& each) { return each.ordinal() == ordinal; });
  if (device == nullptr || address == 0) return;
  Tensors& tensors = device->tensors();
  TestMeter* meter = TestMeter::in_use();
  if (bytes <= 0) {
    if (meter != nullptr) meter->freed(address);
    if (tensors.remove(address)) empty_cache_soon();
    return;
  }
  Activity::note_work();
  const SiteId site = library.call_sites().here();
  if (meter != nullptr) meter->allocated(address, static_cast<size_t>(bytes), site);
  if (tensors.add(address, static_cast<size_t>(bytes), site, reserved, piece_around)) {
    tensors.note_bytes_beside(saturating_sub(device->allocator().bytes_in_use(), reserved));
  }
}

}  // namespace

void report_memory_usage(void* pointer, std::int64_t bytes, size_t allocated, size_t reserved,
                         TorchDevice device) {
  static constinit std::atomic<Report*> next{nullptr};
  if (Library* library = Library::running();
      library != nullptr && device.type == TorchDevice::cuda) {
    guarded([&] {
      count(*library, device.index, reinterpret_cast<Address>(pointer), bytes, reserved);
    });
  }
  if (next == nullptr) next = find_next();
  if (Report* report = next) report(pointer, bytes, allocated, reserved, device);
}
