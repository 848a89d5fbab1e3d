#include "report/stacks/call_sites.h"

#include <utility>

namespace spillway {

static constexpr size_t most_ids = size_t{std::numeric_limits<SiteId>::max()} + 1;

SiteId CallSites::record(CallStack& frames) {
  const LockGuard locked(walker.lock);
  if (const std::uint64_t now = walker.refresh(); std::exchange(modules_seen_, now) != now) {
    own_module_ = walker.modules.around(reinterpret_cast<Address>(&most_ids));
    by_addresses_.clear();
    file_of_.clear();
  }
  std::span<const Address> stack = walker.walk(frames);
  while (!stack.empty() && own_module_->holds(stack.front())) stack = stack.subspan(1);
  stack = stack.first(std::min<size_t>(stack.size(), depth_));

  const std::string_view key(reinterpret_cast<const char*>(stack.data()), stack.size_bytes());
  if (const auto known = by_addresses_.find(key); known != by_addresses_.end())
    return known->second;
  const SiteId site = intern(stack);
  if (by_addresses_.size() < most_ids) by_addresses_.emplace(key, site);
  return site;
}

SiteId CallSites::intern(std::span<const Address> addresses) {
  const bool has_room = stacks_.size() < most_ids;
  std::vector<const Frame*> frames;
  frames.reserve(addresses.size());
  // A return address is that of the next instruction, which may belong to another line or function.
  for (const Address address : addresses) frames.push_back(frame_at(address - 1, has_room));
  if (const auto known = sites_.find(frames); known != sites_.end()) return known->second;
  if (!has_room) return other_sites;

  const auto site = static_cast<SiteId>(stacks_.size());
  stacks_.emplace_back();
  stacks_.back() = sites_.emplace(std::move(frames), site).first->first;
  return site;
}

/// Null for a new frame that may not be added.
const Frame* CallSites::frame_at(Address address, bool may_add) {
  const Module* module = walker.modules.around(address);
  Frame frame{.offset = address};
  if (module != nullptr) {
    const ModuleFile*& file = file_of_[module];
    if (file == nullptr) file = &*files_.insert(module->file()).first;
    frame = {file, address - module->bias};
  }
  const std::pair key(frame.module, frame.offset);
  if (const auto known = frames_.find(key); known != frames_.end()) return &known->second;
  if (!may_add) return nullptr;
  if (module != nullptr) frame.symbol = module->symbol_at(address);
  return &frames_.emplace(key, std::move(frame)).first->second;
}

Stack CallSites::stack_of(SiteId site) {
  const LockGuard locked(walker.lock);
  return stacks_.at(site);
}

}  // namespace spillway
