// The executable and the libraries that are loaded, and what names them once the process has gone.
#pragma once

#include <compare>
#include <span>
#include <string>
#include <vector>

#include "report/stacks/elf_image.h"

namespace spillway {

struct ModuleFile {
  std::string path;
  std::string build_id;  ///< In hexadecimal. Empty if the linker made none.

  /// Without a build id, "SIZE:SECONDS" of the file's last change tells it from a later build.
  std::string stamp;

  // NOLINTNEXTLINE(modernize-use-nullptr): the 0 is in the comparison that the compiler writes.
  auto operator<=>(const ModuleFile&) const = default;
};

struct Module {
  bool holds(Address address) const noexcept { return address - start < size; }

  // These two read the module's memory, so it must be loaded still, as one on the stack is.
  ModuleFile file() const;

  /// The exported function around an address, or nothing. `dladdr` would wait for a thread that is
  /// loading a library, whose constructor may be waiting for this one.
  std::string symbol_at(Address address) const;

  std::string name;  ///< As it was asked for. Empty for the executable.
  Address bias = 0;  ///< From an address in the file to the one in memory.
  Address start = 0;
  size_t size = 0;
  std::string build_id;
  std::span<const ElfImage::Segment> segments;
};

/// Not thread-safe. No thread may fork during `refresh`, as the C library leaves the lock on its
/// list of modules as it was.
class Modules {
 public:
  enum class Change : std::uint8_t {
    none,
    some,
    addresses_reused  ///< A module lies where another one did at an earlier refresh.
  };

  /// Cheap where nothing has changed.
  Change refresh();

  std::span<const Module> all() const noexcept { return modules_; }
  const Module* around(Address address) const noexcept;

 private:
  std::uint64_t changes_seen_ = 0;
  std::vector<Module> modules_;   ///< By address.
  std::vector<Module> unloaded_;  ///< Those whose addresses are still vacant.
};

}  // namespace spillway
