// The stacks from which requests come, each kept once.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "pools/block.h"
#include "pools/spin_lock.h"
#include "report/modules.h"
#include "report/unwinder.h"

namespace spillway {

/// Described when it is first seen, as its module may be unloaded long before a report.
struct Frame {
  const ModuleFile* module = nullptr;  ///< Null for generated code.
  Address offset = 0;                  ///< Within the call, as the module's file counts addresses.
  std::string symbol;
};

/// Innermost first. Stacks and their frames never change, and last as long as their `CallSites`.
using Stack = std::span<const Frame* const>;

class CallSites {
 public:
  static constexpr unsigned greatest_depth = 128;

  /// For all the stacks that come once every other id is taken. It has no frames.
  static constexpr SiteId other_sites = 1;

  /// With depth 0, it records and loads nothing.
  explicit CallSites(unsigned depth);

  /// The site of whoever has called the library.
  SiteId here() {
    if (depth_ == 0) [[likely]] {
      return no_site;
    }
    return record();
  }

  Stack stack_of(SiteId site);

  unsigned depth() const noexcept { return depth_; }

  /// Why the slower unwinder is in use, if it is.
  std::string why_slow();

  /// As of the last request.
  std::vector<std::string> loaded_modules();

  /// Held across a fork, for the sake of `Modules`.
  SpinLock& walking() noexcept { return lock_; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  SiteId record();
  void catch_up_with_modules();
  SiteId intern(std::span<const Address> addresses);
  const Frame* frame_at(Address address, bool may_add);

  unsigned depth_;
  SpinLock lock_;
  Libunwind libunwind_;
  std::string why_slow_;
  Modules modules_;
  const Module* own_module_ = nullptr;

  // These two hold only while the modules stay where they are.
  std::unordered_map<std::string, SiteId, Hash, std::equal_to<>> by_addresses_;
  std::map<const Module*, const ModuleFile*> file_of_;

  std::set<ModuleFile> files_;
  std::map<std::pair<const ModuleFile*, Address>, Frame> frames_;
  std::map<std::vector<const Frame*>, SiteId> sites_;
  std::vector<Stack> stacks_;  ///< By id.
};

}  // namespace spillway
