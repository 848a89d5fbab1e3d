// Reads and patches the ELF tables of a loaded module (the executable or a shared library) in
// memory. Nothing here allocates, so this code can run before the process's `malloc` is ready.
#pragma once

#include <link.h>

#include <exception>
#include <span>
#include <string_view>

#include "pools/base/sizes.h"
#include "report/base/fork_guard.h"

namespace spillway {

/// Calls `visit(dl_phdr_info&)` for each loaded module, until it returns false. `visit` runs inside
/// `dl_iterate_phdr`, under the dynamic loader's lock, so it must not throw.
template <class Visit>
void for_each_module(Visit visit) {
  const auto callback = [](dl_phdr_info* module, size_t /*size*/, void* argument) {
    return (*static_cast<Visit*>(argument))(*module) ? 0 : 1;
  };
  const ForkGuard no_fork;
  dl_iterate_phdr(callback, &visit);
}

/// How many modules the process has loaded and unloaded so far.
struct ModuleChanges {
  std::uint64_t loads = 0;
  std::uint64_t unloads = 0;

  std::uint64_t total() const noexcept { return loads + unloads; }
};

/// Calls `work(ModuleChanges)` while holding the dynamic loader's lock on its list of modules. The
/// caller must hold none of Spillway's locks: the program may call CUDA while it holds the loader's
/// lock, so that lock comes first in the order. An exception from `work` is rethrown after the lock
/// is released.
template <class Work>
void with_modules_locked(Work work) {
  std::exception_ptr thrown;
  for_each_module([&](const dl_phdr_info& first) {
    try {
      work(ModuleChanges{first.dlpi_adds, first.dlpi_subs});
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
    return false;
  });
  if (thrown) std::rethrow_exception(thrown);
}

/// Returns the module's DT_SONAME, or an empty string if it has none.
std::string_view soname_of(const link_map& module) noexcept;

/// Returns whether a library's file name or soname starts with `name`, such as "libcuda.so".
bool is_library(std::string_view name, std::string_view path, std::string_view soname) noexcept;

/// A view of one loaded module's dynamic section, symbols and relocations. The module must stay
/// loaded while the view is used.
class ElfImage {
 public:
  using Segment = ElfW(Phdr);  ///< An ELF program header, and not a segment of a pool.
  using Symbol = ElfW(Sym);
  using Relocation = ElfW(Rela);

  /// `bias` is the load bias: an address in memory minus the same address in the file.
  ElfImage(Address bias, std::span<const Segment> segments) noexcept;
  explicit ElfImage(const dl_phdr_info& module) noexcept
      : ElfImage(module.dlpi_addr, {module.dlpi_phdr, module.dlpi_phnum}) {}

  /// Returns the module's DT_SONAME, or an empty string if it has none.
  std::string_view soname() const noexcept;

  /// Returns whether the module lists `library` as a direct dependency (DT_NEEDED).
  bool needs(std::string_view library) const noexcept;

  /// Returns the dynamic symbol table. The span includes every symbol that the module defines, but
  /// may leave out undefined ones.
  std::span<const Symbol> symbols() const noexcept;

  /// Returns the symbol by which the module defines `name`, or null.
  const Symbol* definition_of(const char* name) const noexcept;
  const char* name_of(const Symbol& symbol) const noexcept { return names_ + symbol.st_name; }

  /// Returns the address to which the loader resolves a symbol that the module defines.
  Address address_of(const Symbol& symbol) const noexcept { return bias_ + symbol.st_value; }
  static bool defines_function(const Symbol& symbol) noexcept {
    return ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF;
  }

  /// Calls `visit(name, word)` for each binding: a word in which the loader stores a symbol's
  /// address. Those are the GOT entries, and the pointers in initialised data.
  template <class Visit>
  void for_each_binding(Visit visit) const {
    for (const std::span<const Relocation> table : {data_relocations(), call_relocations()}) {
      for (const Relocation& relocation : table) {
        if (!is_binding(relocation)) continue;
        visit(name_of(symbols_[ELF64_R_SYM(relocation.r_info)]),
              *reinterpret_cast<const Address*>(bias_ + relocation.r_offset));
      }
    }
  }

  /// Calls `visit(word)` for each aligned word of the module's static data.
  template <class Visit>
  void for_each_word_of_data(Visit visit) const {
    for (const Segment& segment : segments_) {
      if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
      const Address end = round_down(bias_ + segment.p_vaddr + segment.p_memsz, sizeof(Address));
      for (Address at = round_up(bias_ + segment.p_vaddr, sizeof at); at < end; at += sizeof at) {
        visit(*reinterpret_cast<const Address*>(at));
      }
    }
  }

  bool holds(Address address) const noexcept { return segment_around(address) != nullptr; }

  /// Patches the symbol table, so that the loader resolves `symbol` to `target` from now on.
  /// Existing bindings don't change. Fails as `overwrite` does.
  bool redirect(const Symbol& symbol, Address target) const noexcept {
    return overwrite(symbol.st_value, target - bias_);
  }

  /// Stores `value` in a word of the module, making its page writable for the moment if necessary.
  /// Returns false, with `errno` set, if `mprotect` fails.
  bool overwrite(const Address& word, Address value) const noexcept;

 private:
  Address value_of(ElfW(Sxword) tag) const noexcept;
  const void* table_of(ElfW(Sxword) tag) const noexcept;
  const Segment* segment_around(Address address) const noexcept;
  int protection_of_page(Address page) const noexcept;
  std::span<const Relocation> data_relocations() const noexcept;
  std::span<const Relocation> call_relocations() const noexcept;
  static bool is_binding(const Relocation& relocation) noexcept;

  Address bias_;
  std::span<const Segment> segments_;
  std::span<const ElfW(Dyn)> dynamic_;
  const Symbol* symbols_ = nullptr;
  const char* names_ = nullptr;
};

}  // namespace spillway
