#include "interpose/ipc/exporters.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "report/base/text.h"

namespace spillway {
namespace {

/// Hardly any program uses this function, so a module that looks it up is assumed to be looking up
/// the whole driver API, as a statically linked CUDA runtime does.
constexpr const char* rare_call = "cuSurfObjectGetResourceDesc";

/// Libraries that refer to the export calls but never export memory themselves. The shared CUDA
/// runtime and a forwarding driver only offer the calls to others. cuBLAS and cuDNN each contain a
/// static CUDA runtime, but work within one process.
constexpr std::array<std::string_view, 4> never_export{"libcudart", "libcuda.so", "libcublas",
                                                       "libcudnn"};

bool is_export_call(const char* name) {
  return name[0] == 'c' && (std::strcmp(name, "cuIpcGetMemHandle") == 0 ||
                            std::strcmp(name, "cudaIpcGetMemHandle") == 0);
}

bool never_exports(std::string_view path) {
  const std::string_view file = file_name(path);
  return std::ranges::any_of(never_export, [&](auto start) { return file.starts_with(start); });
}

bool imports_an_export_call(const dl_phdr_info& module) {
  bool is_found = false;
  ElfImage(module).for_each_binding(
      [&](const char* name, const Address& /*word*/) { is_found |= is_export_call(name); });
  return is_found;
}

}  // namespace

constinit Exporters::ReturnAddresses Exporters::export_look_ups_;
constinit Exporters::ReturnAddresses Exporters::whole_api_look_ups_;
constinit Exporters::ReturnAddresses Exporters::driver_look_ups_;

void Exporters::ReturnAddresses::add(Address caller) noexcept {
  for (std::atomic<Address>& place : addresses_) {
    Address found = place;
    if (found == 0 && place.compare_exchange_strong(found, caller)) return void(++changes);
    if (found == caller) return;
  }
  if (!has_overflowed_.exchange(true)) ++changes;
}

bool Exporters::ReturnAddresses::any_in(const dl_phdr_info& module) const noexcept {
  const auto is_inside = [&](Address caller) {
    return std::ranges::any_of(std::span(module.dlpi_phdr, module.dlpi_phnum), [&](auto& segment) {
      return segment.p_type == PT_LOAD &&
             caller - module.dlpi_addr - segment.p_vaddr < segment.p_memsz;
    });
  };
  const auto end = std::ranges::find_if(addresses_, [](Address caller) { return caller == 0; });
  return std::any_of(addresses_.begin(), end, is_inside);
}

void Exporters::note_look_up(const char* name, Address caller) noexcept {
  // Require a capital after "cu", so that names such as `curl_easy_init` don't count.
  if (name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z')
    driver_look_ups_.add(caller);
  if (is_export_call(name)) export_look_ups_.add(caller);
  if (std::strcmp(name, rare_call) == 0) whole_api_look_ups_.add(caller);
}

void Exporters::note_export() noexcept {
  if (!has_exported_.exchange(true)) ++changes;
}

Exporters::Evidence Exporters::evidence() {
  if (has_exported_) return Evidence::has_exported;
  Evidence found{};
  with_modules_locked([&](ModuleChanges modules) {
    const LockGuard locked(mutex_);
    if (const std::uint64_t now = changes; now != changes_seen_ && !is_export_call_imported_) {
      changes_seen_ = now;
      if (std::exchange(unloads_seen_, modules.unloads) != modules.unloads) modules_read_ = 0;
      evidence_ = read_modules();
    }
    found = evidence_;
  });
  return found;
}

Exporters::Evidence Exporters::read_modules() {
  Evidence found = export_look_ups_.has_overflowed()   ? Evidence::unknown
                   : driver_look_ups_.has_overflowed() ? Evidence::not_so_far
                                                       : Evidence::cannot_export;
  const size_t read_before = modules_read_;
  size_t count = 0;
  bool is_imported = false;
  for_each_module([&](const dl_phdr_info& module) {
    // A module's imports never change, so they are read only once. Its look-ups can grow, so they
    // are checked every time.
    const bool is_new = ++count > read_before;
    const bool has_looked_up = export_look_ups_.any_in(module);
    const bool finds_calls = has_looked_up || driver_look_ups_.any_in(module);
    if ((!is_new && !finds_calls) || never_exports(module.dlpi_name)) return true;
    if (finds_calls) found = std::max(found, Evidence::not_so_far);
    if (has_looked_up) {
      found = std::max(
          found, whole_api_look_ups_.any_in(module) ? Evidence::unknown : Evidence::may_export);
    }
    is_imported = is_new && imports_an_export_call(module);
    return !is_imported;
  });
  modules_read_ = count;
  is_export_call_imported_ = is_imported;
  return is_export_call_imported_ ? Evidence::may_export : found;
}

}  // namespace spillway
