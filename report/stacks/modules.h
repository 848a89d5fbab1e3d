// The list of loaded modules, which are the executable and the shared libraries. It maps a code
// address to a module, and a module to its file, so that the `spillway` command can symbolize a
// stack after the process has ended.
#pragma once

#include <compare>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "report/stacks/elf_image.h"

namespace spillway {

/// Identifies the file of a module, or a Python source file, in a report.
struct ModuleFile {
  std::string path;
  std::string build_id;  ///< In hexadecimal. Empty if the linker made none.

  /// Set only if there is no build id: the file's size and modification time, as "SIZE:SECONDS".
  /// The command uses it to notice that the file has been rebuilt since.
  std::string stamp;

  // NOLINTNEXTLINE(modernize-use-nullptr): the 0 is in the comparison that the compiler writes.
  auto operator<=>(const ModuleFile&) const = default;
};

struct CodeRange {
  bool holds(Address address) const noexcept { return address - start < size; }

  Address start = 0;
  size_t size = 0;
};

struct Module {
  bool holds(Address address) const noexcept { return code().holds(address); }
  CodeRange code() const noexcept { return {start, size}; }

  /// Identifies the module's file, from /proc/self/maps. The module must still be loaded, which is
  /// certain for a module that has a frame on the calling thread's stack.
  ModuleFile file() const;

  /// Returns the name of the exported function that contains `address`, or an empty string. The
  /// module must still be loaded. This avoids `dladdr`, which waits for any thread that is loading
  /// a library, while that library's constructor may be waiting for the calling thread.
  std::string symbol_at(Address address) const;

  std::string name;  ///< The loader's name, which may be relative. Empty for the executable.
  Address bias = 0;  ///< Add this to an address in the file to get the address in memory.
  Address start = 0;
  size_t size = 0;
  std::string build_id;
  std::span<const ElfImage::Segment> segments;
};

/// A copy of the loader's list of modules. Not thread-safe.
class Modules {
 public:
  /// Brings the list up to date. Call this only inside `with_modules_locked`. If nothing has been
  /// unloaded since the last refresh, only the new modules are read.
  ///
  /// Returns whether a module now occupies addresses at which a different module was seen earlier.
  /// Anything that is cached by code address is stale then.
  bool refresh(ModuleChanges changes);

  /// Both describe the last refresh. As long as `changes().unloads` stays the same, `all()` only
  /// grows at its end.
  ModuleChanges changes() const noexcept { return changes_; }
  std::span<const Module> all() const noexcept { return modules_; }

  /// Returns the module that contains `address`, or null. The pointer is valid until the next
  /// refresh.
  const Module* around(Address address) const noexcept;

 private:
  ModuleChanges changes_;
  std::vector<Module> modules_;         ///< In the loader's order.
  std::map<Address, size_t> by_start_;  ///< Indices into `modules_`.
  std::vector<Module> unloaded_;        ///< Unloaded modules whose addresses aren't reused yet.
};

}  // namespace spillway
