// The stacks from which requests come, each kept once.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "pools/core/block.h"
#include "report/stacks/stack_walker.h"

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
  /// For all the stacks that come once every other id is taken. It has no frames.
  static constexpr SiteId other_sites = 1;

  /// With depth 0, it records and loads nothing.
  explicit CallSites(unsigned depth) : walker(depth), depth_(depth), stacks_(other_sites + 1) {}

  /// The site of whoever has called the library.
  SiteId here() {
    CallStack stack;
    return here(stack);
  }
  SiteId here(CallStack& stack) { return depth_ == 0 ? no_site : record(stack); }

  Stack stack_of(SiteId site);

  unsigned depth() const noexcept { return depth_; }

  StackWalker walker;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  SiteId record(CallStack& frames);
  SiteId intern(std::span<const Address> addresses) REQUIRES(walker.lock);
  const Frame* frame_at(Address address, bool may_add) REQUIRES(walker.lock);

  unsigned depth_;

  // These hold only while the modules stay where they are.
  std::uint64_t modules_seen_ GUARDED_BY(walker.lock) = 0;
  const Module* own_module_ GUARDED_BY(walker.lock) = nullptr;
  std::unordered_map<std::string, SiteId, Hash, std::equal_to<>> by_addresses_
      GUARDED_BY(walker.lock);
  std::map<const Module*, const ModuleFile*> file_of_ GUARDED_BY(walker.lock);

  std::set<ModuleFile> files_ GUARDED_BY(walker.lock);
  std::map<std::pair<const ModuleFile*, Address>, Frame> frames_ GUARDED_BY(walker.lock);
  std::map<std::vector<const Frame*>, SiteId> sites_ GUARDED_BY(walker.lock);
  std::vector<Stack> stacks_ GUARDED_BY(walker.lock);  ///< By id.
};

}  // namespace spillway
