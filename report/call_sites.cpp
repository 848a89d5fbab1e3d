#include "report/call_sites.h"

#include <algorithm>
#include <mutex>

namespace spillway {
namespace {

constexpr size_t most_ids = size_t{std::numeric_limits<SiteId>::max()} + 1;

/// A build without optimisation has this many.
constexpr size_t most_own_frames = 14;

}  // namespace

CallSites::CallSites(unsigned depth) : depth_(depth), stacks_(other_sites + 1) {
  if (std::string error; depth_ > 0 && !libunwind_.open(error)) {
    why_slow_ = "libunwind can't be loaded (" + error + ')';
  }
}

SiteId CallSites::record() {
  std::array<Address, greatest_depth + most_own_frames> buffer;
  const auto room = std::span(buffer).first(depth_ + most_own_frames);
  const std::lock_guard locked(lock_);
  catch_up_with_modules();
  std::span<const Address> stack =
      why_slow_.empty() ? libunwind_.walk(room) : walk_with_libgcc(room);
  while (!stack.empty() && own_module_->holds(stack.front())) stack = stack.subspan(1);
  stack = stack.first(std::min<size_t>(stack.size(), depth_));

  const std::string_view key(reinterpret_cast<const char*>(stack.data()), stack.size_bytes());
  if (const auto known = by_addresses_.find(key); known != by_addresses_.end())
    return known->second;
  const SiteId site = intern(stack);
  if (by_addresses_.size() < most_ids) by_addresses_.emplace(key, site);
  return site;
}

void CallSites::catch_up_with_modules() {
  const Modules::Change change = modules_.refresh();
  if (change == Modules::Change::none) return;
  own_module_ = modules_.around(reinterpret_cast<Address>(&walk_with_libgcc));
  by_addresses_.clear();
  file_of_.clear();
  // libunwind would take the new code's frames for the old one's, and can't be made to forget them.
  if (change == Modules::Change::addresses_reused && why_slow_.empty()) {
    why_slow_ = "a library was loaded where another had been";
  }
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
  const Module* module = modules_.around(address);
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
  const std::lock_guard locked(lock_);
  return stacks_.at(site);
}

std::string CallSites::why_slow() {
  const std::lock_guard locked(lock_);
  return why_slow_;
}

std::vector<std::string> CallSites::loaded_modules() {
  const std::lock_guard locked(lock_);
  std::vector<std::string> names(modules_.all().size());
  std::ranges::transform(modules_.all(), names.begin(), &Module::name);
  return names;
}

}  // namespace spillway
