#include "interpose/loader/redirect.h"

#include <dlfcn.h>

#include <algorithm>
#include <cerrno>

#include "interpose/callers/arenas.h"
#include "interpose/driver/next_dlsym.h"
#include "interpose/hooks/frameworks/nvml.h"
#include "interpose/hooks/hook.h"
#include "interpose/loader/late_load.h"
#include "interpose/loader/real_driver.h"
#include "interpose/loader/table.h"
#include "report/stacks/elf_image.h"

// NOLINTNEXTLINE(clang-diagnostic-reserved-*)
extern "C" [[gnu::visibility("default")]] void __gmon_start__();

namespace spillway {
namespace {

// `__gmon_start__` also runs for a sanitizer's runtime library, before that has initialised, and
// instrumented code can't run so early.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool can_run_while_libraries_start = false;
#else
constexpr bool can_run_while_libraries_start = true;
#endif

/// Recognises a driver library by its file name or soname. Its symbols wouldn't identify it,
/// because the CUDA stubs in TensorFlow and XLA define the same ones.
bool is_driver(std::string_view path, std::string_view soname) {
  return is_library("libcuda.so", path, soname);
}

bool is_driver(const dl_phdr_info& module) {
  return is_driver(module.dlpi_name, ElfImage(module).soname());
}

/// Calls `visit(image, symbol)` for the functions that `dlsym` would find through the driver's
/// handle: first the driver's own, and then those of its direct dependencies. A forwarding driver
/// may leave some functions to a library that it links.
template <class Visit>
void for_each_function(const dl_phdr_info& driver_module, Visit visit) {
  const auto visit_image = [&](const ElfImage& image) {
    for (const ElfImage::Symbol& symbol : image.symbols()) {
      if (ElfImage::defines_function(symbol)) visit(image, symbol);
    }
  };
  const ElfImage own(driver_module);
  visit_image(own);
  for_each_module([&](const dl_phdr_info& module) {
    if (is_linked_by(own, module)) visit_image(ElfImage(module));
    return true;
  });
}

/// Returns the slot of `driver_libraries` that this driver has been redirected to, or null if it
/// hasn't been. The test is whether its symbols point at Spillway's entry points. The load address
/// wouldn't do, because a library may be unloaded and then loaded afresh at the same address.
DriverLibrary* slot_of(const dl_phdr_info& driver_module) {
  DriverLibrary* slot = nullptr;
  for_each_function(driver_module, [&](const ElfImage& image, const ElfImage::Symbol& symbol) {
    if (slot == nullptr) slot = library_of_entry_point(image.address_of(symbol));
  });
  return slot;
}

/// Saves the address of each driver function in `library.calls`, and rewrites the symbols of the
/// hooked ones so that future look-ups resolve to Spillway's entry points. Returns false if any
/// symbol couldn't be written.
bool redirect_symbols(const dl_phdr_info& driver_module, DriverLibrary& library) {
  bool wrote_all = true;
  for_each_function(driver_module, [&](const ElfImage& image, const ElfImage::Symbol& symbol) {
    const CallRow* call = call_named(image.name_of(symbol));
    if (call == nullptr || call->address_in(library.calls) != nullptr) return;
    call->address_in(library.calls) = reinterpret_cast<void*>(image.address_of(symbol));
    if (call->is_hooked()) wrote_all &= image.redirect(symbol, call->entry_point(library));
  });
  return wrote_all;
}

/// Rewrites the GOT entries and function pointers that already point at the driver's hooked
/// functions. Modules that were loaded together with the driver were bound to it before its symbols
/// could be redirected. Returns false if any binding couldn't be written.
bool redirect_bindings(const dl_phdr_info& driver_module, DriverLibrary& library) {
  bool wrote_all = true;
  for_each_module([&](const dl_phdr_info& module) {
    if (module.dlpi_phdr == driver_module.dlpi_phdr) return true;
    const ElfImage image(module);
    image.for_each_binding([&](const char* name, const Address& word) {
      const CallRow* call = call_named(name);
      if (call != nullptr && call->is_hooked() && word != 0 &&
          word == reinterpret_cast<Address>(call->address_in(library.calls))) {
        wrote_all &= image.overwrite(word, call->entry_point(library));
      }
    });
    return true;
  });
  return wrote_all;
}

/// Frees the slots of driver libraries that are no longer loaded.
void vacate_unloaded() {
  std::array<bool, driver_libraries.size()> is_loaded{};
  for_each_module([&](const dl_phdr_info& module) {
    const DriverLibrary* slot = is_driver(module) ? slot_of(module) : nullptr;
    if (slot != nullptr) is_loaded[slot - driver_libraries.data()] = true;
    return true;
  });
  for (size_t slot = 0; slot < is_loaded.size(); ++slot) {
    if (!is_loaded[slot] && driver_libraries[slot].path != nullptr) driver_libraries[slot].vacate();
  }
}

/// Redirects every driver library that has no slot yet, and NVML. Returns a description of what
/// failed, or null on success. The caller must hold the loader's lock on its list of modules.
const char* redirect_new_drivers() {
  vacate_unloaded();
  redirect_nvml();
  if (late_load::has_begun()) late_load::rebind_new_modules();
  const char* failure = nullptr;
  for_each_module([&](const dl_phdr_info& module) {
    if (!is_driver(module) || slot_of(module) != nullptr) return true;
    auto* const library = std::ranges::find(driver_libraries, nullptr, &DriverLibrary::path);
    if (library == driver_libraries.end()) {
      failure = "more than four driver libraries are loaded";
      return false;
    }
    library->path = module.dlpi_name;
    if (!redirect_symbols(module, *library) || !redirect_bindings(module, *library)) {
      failure = "the system forbids redirecting the driver's symbols, as mprotect fails";
    }
    return true;
  });
  return failure;
}

/// Returns whether a driver library or NVML may have been loaded or unloaded since the last call.
/// The loader appends new modules to its list, so only the tail is examined, unless something has
/// been unloaded. Each examined module is also passed to `arenas::note_module`. The caller must
/// hold the loader's lock on the list.
bool may_drivers_have_changed(ModuleChanges changes) {
  static constinit std::atomic<const link_map*> last_seen{nullptr};
  static constinit std::atomic<std::uint64_t> unloads_seen{0};
  bool may_have = false;
  if (unloads_seen.exchange(changes.unloads) != changes.unloads) {
    last_seen = nullptr;
    may_have = std::ranges::any_of(driver_libraries, &DriverLibrary::path);
  }
  const link_map* module = last_seen != nullptr ? last_seen.load()->l_next : _r_debug.r_map;
  for (; module != nullptr; module = module->l_next) {
    const std::string_view soname = soname_of(*module);
    may_have |= is_driver(module->l_name, soname) || is_nvml(module->l_name, soname);
    arenas::note_module(module->l_name);
    last_seen = module;
  }
  return may_have;
}

constinit std::atomic<bool> must_search{false};

}  // namespace

void redirect_drivers() noexcept {
  static constinit std::atomic<std::uint64_t> changes_seen{0};
  const int saved_errno = errno;
  const char* failure = nullptr;
  // A module appears in the loader's list before it has been relocated, and must not be patched
  // until then. `dladdr` is called only because it blocks until any `dlopen` in another thread has
  // finished. If the list is the same after that wait as before, every module in it is relocated.
  for (std::uint64_t waited_at = 0;;) {
    bool is_done = false;
    with_modules_locked([&](ModuleChanges changes) {
      if (changes_seen.exchange(changes.total()) != changes.total()) {
        ++Exporters::changes;
        if (may_drivers_have_changed(changes) || late_load::has_begun()) must_search = true;
      }
      if (changes.total() == waited_at && must_search.exchange(false))
        failure = redirect_new_drivers();
      is_done = !must_search;
      waited_at = changes.total();
    });
    if (is_done) break;
    Dl_info unused{};
    dladdr(&unused, &unused);
  }
  if (failure != nullptr) disable_hooks(failure);
  errno = saved_errno;
}

void redirect_after_late_load(bool has_cuda_started) {
  late_load::begin();
  must_search = true;
  redirect_drivers();
  for_each_module([](const dl_phdr_info& module) {
    DriverLibrary* library = is_driver(module) ? slot_of(module) : nullptr;
    if (library != nullptr) late_load::redirect_saved_addresses(module, *library);
    return true;
  });
  for (const DriverLibrary& library : driver_libraries) {
    if (has_cuda_started && library.path != nullptr &&
        !late_load::gives_exported_addresses(library)) {
      disable_hooks("CUDA was started before Spillway, through a driver that forwards its calls");
    }
  }
}

bool sees_every_library_start() noexcept {
  return can_run_while_libraries_start &&
         next_dlsym(RTLD_DEFAULT)(RTLD_DEFAULT, "__gmon_start__") ==
             reinterpret_cast<void*>(&__gmon_start__);
}

void disable_hooks(const char* why) noexcept {
  if (frees_can_bypass_hooks.exchange(true)) return;
  // Make every thread forget its cached contexts, so that its next request sees the flag.
  ++Registry::epoch;
  guarded([] { Library::start(); });  // This reads SPILLWAY_LOG, which the warning obeys.
  log(LogLevel::warn,
      "%s. The program could then free a pooled block without Spillway's knowledge, so Spillway "
      "hands out no slices of its pools: the driver serves every request, and nothing spills",
      why);
}

}  // namespace spillway

/// The `_init` code of every shared library calls `__gmon_start__`, if any module defines it, after
/// the library is relocated and before its constructors run. Defining it lets Spillway redirect a
/// new driver before any constructor can call that driver.
///
/// The symbol is meant for gprof, so a program built with -pg has its own definition, which takes
/// precedence. In such a program, the next `dlsym` call finds the new driver instead.
// NOLINTNEXTLINE(clang-diagnostic-reserved-*)
SPILLWAY_RUNS_EARLY void __gmon_start__() {
  if constexpr (spillway::can_run_while_libraries_start) {
    spillway::redirect_drivers();
    spillway::arenas::on_library_start();
  }
}

/// Redirects a driver that the program links directly, in case `__gmon_start__` hasn't done so.
[[gnu::constructor]] static void redirect_linked_driver() { spillway::redirect_drivers(); }
