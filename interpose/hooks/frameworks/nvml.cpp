#include "interpose/hooks/frameworks/nvml.h"

#include <unistd.h>

#include "interpose/driver/nvml_abi.h"
#include "interpose/hooks/hook.h"
#include "interpose/process/library.h"
#include "report/stacks/elf_image.h"

namespace spillway {
namespace {

// NVML's own functions. The last two may be null.
constinit std::atomic<nvml::Result (*)(nvml::Device, nvml::Memory*)> real_memory_info{nullptr};
constinit std::atomic<nvml::Result (*)(nvml::Device, nvml::MemoryV2*)> real_memory_info_v2{nullptr};
constinit std::atomic<nvml::Result (*)(nvml::Device, char*, unsigned)> real_uuid{nullptr};

/// Set during a hook, in case NVML or the driver calls the hooked functions itself.
constinit thread_local bool is_in_hook = false;

/// NVML begins a MIG instance's UUID with `MIG-`, where Spillway writes `GPU-`.
Device* device_in_use(Library& library, nvml::Device handle) {
  constexpr size_t prefix = 4;
  nvml::Uuid uuid{};
  const auto ask = real_uuid.load();
  if (ask == nullptr || ask(handle, uuid.data(), uuid.size() - 1) != nvml::success) return nullptr;
  return library.registry().find_device([&](const Device& device) {
    return device.uuid().size() > prefix && device.uuid().substr(prefix) == &uuid[prefix];
  });
}

/// CUDA's size of a device is NVML's, less what the driver reserves for itself.
size_t size_by_cuda(nvml::Device handle, size_t total) {
  nvml::MemoryV2 memory;
  const auto ask = real_memory_info_v2.load();
  return ask != nullptr && ask(handle, &memory) == nvml::success ? total - memory.reserved : total;
}

/// Returns what CUDA would say of the device, or nothing if NVML's own answer stands. A program
/// often asks before it starts CUDA, and then only the settings are read.
std::optional<nvml::Memory> figures_by_cuda(nvml::Device handle, size_t total, size_t free) {
  Library* library = Library::running();
  const auto own_settings =
      library == nullptr ? std::make_unique<Settings>(Settings::read(environ)) : nullptr;
  const Settings& settings = library != nullptr ? library->settings() : *own_settings;
  const std::optional<Size> limit =
      library != nullptr ? library->registry().device_limit() : settings.device_limit;
  if (!limit && !settings.oversubscribe && !settings.shares) return std::nullopt;

  Device* device = library != nullptr ? device_in_use(*library, handle) : nullptr;
  const ReportedCapacity capacity =
      device != nullptr ? device->reported_capacity()
                        : ReportedCapacity(settings, std::nullopt, size_by_cuda(handle, total));
  const size_t size = capacity.total(limit);
  if (device == nullptr || !device->allocator().quote_free_bytes(free, capacity.on_host)) {
    free = round_down(std::min(free, size - capacity.on_host), sizing::granule) + capacity.on_host;
  }
  free = std::min(free, size);
  return nvml::Memory{size, free, size - free};
}

template <class Figures>
nvml::Result memory_info(nvml::Result (*real)(nvml::Device, Figures*), nvml::Device handle,
                         Figures* memory) {
  if (is_in_hook || locks_held_by_this_thread > 0) return real(handle, memory);
  is_in_hook = true;
  const ScopeExit leave([] { is_in_hook = false; });
  const nvml::Result result = real(handle, memory);
  if (result != nvml::success || memory == nullptr) return result;
  guarded([&] {
    const auto figures = figures_by_cuda(handle, memory->total, memory->free);
    if (!figures) return;
    memory->total = figures->total;
    memory->free = figures->free;
    memory->used = figures->used;
    if constexpr (requires { memory->reserved; }) memory->reserved = 0;
  });
  return result;
}

nvml::Result hook(nvml::Device handle, nvml::Memory* memory) {
  return memory_info(real_memory_info.load(), handle, memory);
}

nvml::Result hook_v2(nvml::Device handle, nvml::MemoryV2* memory) {
  return memory_info(real_memory_info_v2.load(), handle, memory);
}

constexpr const char* name_v1 = "nvmlDeviceGetMemoryInfo";

/// Stores the address of the function `name` in `real`, and returns its symbol or null.
template <class Function>
const ElfImage::Symbol* find(const ElfImage& library, const char* name,
                             std::atomic<Function*>& real) {
  const ElfImage::Symbol* symbol = library.definition_of(name);
  real = symbol != nullptr ? reinterpret_cast<Function*>(library.address_of(*symbol)) : nullptr;
  return symbol;
}

/// If a write fails, that caller simply gets NVML's own figures.
template <class Function>
void redirect(const dl_phdr_info& module, const char* name, std::atomic<Function*>& real,
              Function* replacement) {
  const ElfImage library(module);
  const ElfImage::Symbol* symbol = find(library, name, real);
  if (symbol == nullptr) return;
  const auto target = reinterpret_cast<Address>(replacement);
  library.redirect(*symbol, target);
  for_each_module([&](const dl_phdr_info& other) {
    if (other.dlpi_phdr == module.dlpi_phdr) return true;
    const ElfImage image(other);
    image.for_each_binding([&](const char* /*name*/, const Address& word) {
      if (word == reinterpret_cast<Address>(real.load())) image.overwrite(word, target);
    });
    return true;
  });
}

}  // namespace

bool is_nvml(std::string_view path, std::string_view soname) noexcept {
  return is_library("libnvidia-ml.so", path, soname);
}

void redirect_nvml() noexcept {
  std::optional<dl_phdr_info> chosen;
  for_each_module([&](const dl_phdr_info& module) {
    const ElfImage image(module);
    const ElfImage::Symbol* symbol =
        is_nvml(module.dlpi_name, image.soname()) ? image.definition_of(name_v1) : nullptr;
    if (symbol == nullptr) return true;
    const bool is_redirected = image.address_of(*symbol) == reinterpret_cast<Address>(&hook);
    if (is_redirected || !chosen) chosen = is_redirected ? std::nullopt : std::optional(module);
    return !is_redirected;
  });
  if (!chosen) return;
  find(ElfImage(*chosen), "nvmlDeviceGetUUID", real_uuid);
  redirect(*chosen, "nvmlDeviceGetMemoryInfo_v2", real_memory_info_v2, hook_v2);
  redirect(*chosen, name_v1, real_memory_info, hook);
}

}  // namespace spillway
