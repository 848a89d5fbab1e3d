#include "interpose/loader/late_load.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "interpose/loader/real_driver.h"
#include "interpose/loader/table.h"
#include "report/stacks/elf_image.h"

namespace spillway::late_load {
namespace {

struct Replacement {
  const char* name;
  Address address;
};

constinit std::atomic<const std::vector<Replacement>*> replacements{nullptr};

bool is_spillway(const dl_phdr_info& module) {
  return ElfImage(module).holds(reinterpret_cast<Address>(&replacements));
}

/// Spillway's replacement for a libc function calls libc's own. So it may take the place of libc's,
/// but not that of a library which the user has preloaded, or that library would be skipped.
bool may_replace(const char* name) {
  const std::string_view text = name;
  if (text.starts_with("_ZN3c10")) return true;
  if (text.starts_with("cu") || text.starts_with("spillway_")) return false;
  // RTLD_DEFAULT would find Spillway's own function, as the library is linked with -Bsymbolic.
  static void* const program = dlopen(nullptr, RTLD_LAZY);
  const void* in_force = dlsym(program, name);
  const bool is_libcs = in_force != nullptr && in_force == dlsym(RTLD_NEXT, name);
  // Clear a failed look-up's error, or the program's next `dlerror` would return it.
  dlerror();
  return is_libcs;
}

}  // namespace

void begin() {
  std::optional<ElfImage> own;
  for_each_module([&](const dl_phdr_info& module) {
    if (is_spillway(module)) own.emplace(module);
    return !own;
  });
  auto chosen = std::make_unique<std::vector<Replacement>>();
  for (const ElfImage::Symbol& symbol : own.value().symbols()) {
    if (ElfImage::defines_function(symbol) && may_replace(own->name_of(symbol))) {
      chosen->push_back({own->name_of(symbol), own->address_of(symbol)});
    }
  }
  replacements = chosen.release();
}

bool has_begun() noexcept { return replacements != nullptr; }

void rebind_new_modules() noexcept {
  // The loader appends new modules to its list. After an unload, all are examined again.
  static constinit size_t modules_seen = 0;
  static constinit std::uint64_t unloads_seen = 0;
  size_t position = 0;
  for_each_module([&](const dl_phdr_info& module) {
    if (std::exchange(unloads_seen, module.dlpi_subs) != module.dlpi_subs) modules_seen = 0;
    if (position++ < modules_seen || is_spillway(module)) return true;
    const ElfImage image(module);
    image.for_each_binding([&](const char* name, const Address& word) {
      for (const Replacement& each : *replacements.load()) {
        if (name[0] == each.name[0] && std::strcmp(name, each.name) == 0 && word != each.address) {
          image.overwrite(word, each.address);
        }
      }
    });
    return true;
  });
  modules_seen = position;
}

void redirect_saved_addresses(const dl_phdr_info& driver_module, DriverLibrary& library) noexcept {
  const ElfImage driver_image(driver_module);
  Address lowest = unlimited;
  Address highest = 0;
  for (const CallRow& call : hooked_calls()) {
    if (const auto real = reinterpret_cast<Address>(call.address_in(library.calls))) {
      lowest = std::min(lowest, real);
      highest = std::max(highest, real);
    }
  }
  for_each_module([&](const dl_phdr_info& module) {
    const ElfImage image(module);
    // The driver and the libraries behind it must keep calling the real functions.
    if (module.dlpi_phdr == driver_module.dlpi_phdr || is_spillway(module) ||
        is_linked_by(driver_image, module)) {
      return true;
    }
    image.for_each_word_of_data([&](const Address& word) {
      const Address value = __atomic_load_n(&word, __ATOMIC_RELAXED);
      if (value < lowest || value > highest) return;
      for (const CallRow& call : hooked_calls()) {
        if (value != reinterpret_cast<Address>(call.address_in(library.calls))) continue;
        image.overwrite(word, call.entry_point(library));
        return;
      }
    });
    return true;
  });
}

bool gives_exported_addresses(const DriverLibrary& library) {
  constexpr int version = 11030;  // The first that has `cuGetProcAddress`.
  const void* answer = real_address_of(library, "cuMemFree", version, 0);
  return answer == nullptr || answer == library.calls.cuMemFree_v2.address;
}

}  // namespace spillway::late_load
