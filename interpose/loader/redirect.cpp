#include "interpose/loader/redirect.h"

#include <dlfcn.h>

#include <algorithm>
#include <cerrno>

#include "interpose/callers/arenas.h"
#include "interpose/driver/next_dlsym.h"
#include "interpose/hooks/hook.h"
#include "interpose/loader/table.h"
#include "report/base/text.h"
#include "report/stacks/elf_image.h"

// NOLINTNEXTLINE(clang-diagnostic-reserved-*)
extern "C" [[gnu::visibility("default")]] void __gmon_start__();

namespace spillway {
namespace {

// A sanitizer's runtime is one of the libraries that start, and our code can't run before it has.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool can_run_while_libraries_start = false;
#else
constexpr bool can_run_while_libraries_start = true;
#endif

/// By name, as the stubs in TensorFlow and XLA define the very same symbols.
bool is_driver(std::string_view path, std::string_view soname) {
  constexpr std::string_view name = "libcuda.so";
  return file_name(path).starts_with(name) || soname.starts_with(name);
}

bool is_driver(const dl_phdr_info& module) {
  return is_driver(module.dlpi_name, ElfImage(module).soname());
}

/// Calls `visit(image, symbol)` for each function that `dlsym` would find through the driver's
/// handle: its own first, and then those of the libraries that it links, as a forwarder may.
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
    const ElfImage image(module);
    if (own.needs(image.soname()) || own.needs(module.dlpi_name) ||
        own.needs(file_name(module.dlpi_name))) {
      visit_image(image);
    }
    return true;
  });
}

/// The slot that a driver has been redirected to, or null. The symbols tell, where the address
/// wouldn't: a library may have been unloaded and loaded again at the same one.
DriverLibrary* slot_of(const dl_phdr_info& driver_module) {
  DriverLibrary* slot = nullptr;
  for_each_function(driver_module, [&](const ElfImage& image, const ElfImage::Symbol& symbol) {
    if (slot == nullptr) slot = library_of_entry_point(image.address_of(symbol));
  });
  return slot;
}

/// This and the next say whether they could write all that they had to.
bool redirect_symbols(const dl_phdr_info& driver_module, DriverLibrary& library) {
  bool is_whole = true;
  for_each_function(driver_module, [&](const ElfImage& image, const ElfImage::Symbol& symbol) {
    const CallRow* call = call_named(image.name_of(symbol));
    if (call == nullptr || call->address_in(library.calls) != nullptr) return;
    call->address_in(library.calls) = reinterpret_cast<void*>(image.address_of(symbol));
    if (call->is_hooked()) is_whole &= image.redirect(symbol, call->entry_point(library));
  });
  return is_whole;
}

/// The modules that were loaded together with the driver have been bound to it already.
bool redirect_bindings(const dl_phdr_info& driver_module, DriverLibrary& library) {
  bool is_whole = true;
  for_each_module([&](const dl_phdr_info& module) {
    if (module.dlpi_phdr == driver_module.dlpi_phdr) return true;
    const ElfImage image(module);
    image.for_each_binding([&](const char* name, const Address& word) {
      const CallRow* call = call_named(name);
      if (call != nullptr && call->is_hooked() && word != 0 &&
          word == reinterpret_cast<Address>(call->address_in(library.calls))) {
        is_whole &= image.overwrite(word, call->entry_point(library));
      }
    });
    return true;
  });
  return is_whole;
}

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

/// Gives what went wrong, or null. Needs the loader's lock on its list of modules.
const char* redirect_new() {
  vacate_unloaded();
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

/// Looks at the modules that are new since the last call, and says whether a driver may have come
/// or gone. New ones join the end of the loader's list, so the cost doesn't grow with its length.
/// Needs the loader's lock on that list.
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
    may_have |= is_driver(module->l_name, soname_of(*module));
    arenas::note_module(module->l_name);
    last_seen = module;
  }
  return may_have;
}

}  // namespace

void redirect_drivers() noexcept {
  static constinit std::atomic<std::uint64_t> changes_seen{0};
  static constinit std::atomic<bool> must_search{false};
  const int saved_errno = errno;
  const char* failure = nullptr;
  // A module is in the list before it has been relocated, and must not be touched until then.
  // `dladdr` waits for any load in another thread, so a list that is the same after it is safe.
  for (std::uint64_t waited_at = 0;;) {
    bool is_done = false;
    with_modules_locked([&](ModuleChanges changes) {
      if (changes_seen.exchange(changes.total()) != changes.total()) {
        ++Exporters::changes;
        if (may_drivers_have_changed(changes)) must_search = true;
      }
      if (changes.total() == waited_at && must_search.exchange(false)) failure = redirect_new();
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

bool sees_every_library_start() noexcept {
  return can_run_while_libraries_start &&
         next_dlsym(RTLD_DEFAULT)(RTLD_DEFAULT, "__gmon_start__") ==
             reinterpret_cast<void*>(&__gmon_start__);
}

void disable_hooks(const char* why) noexcept {
  if (frees_can_bypass_hooks.exchange(true)) return;
  ++Registry::epoch;
  guarded([] { Library::start(); });  // It reads SPILLWAY_LOG.
  log(LogLevel::warn,
      "%s. A free could then miss Spillway, so it hands out no slices: the driver serves every "
      "request, and nothing spills",
      why);
}

}  // namespace spillway

/// Every library's start-up code calls this if it is defined, once the loader has relocated it and
/// before its constructors. It is meant for gprof, so a program that is built with -pg has its own,
/// and there the next `dlsym` finds the driver.
// NOLINTNEXTLINE(clang-diagnostic-reserved-*)
SPILLWAY_RUNS_EARLY void __gmon_start__() {
  if constexpr (spillway::can_run_while_libraries_start) {
    spillway::redirect_drivers();
    spillway::arenas::on_library_start();
  }
}

[[gnu::constructor]] static void redirect_linked_driver() { spillway::redirect_drivers(); }
