#include "report/stacks/call_sites.h"

#include <sys/prctl.h>

#include <utility>

#include "report/base/log.h"
#include "report/base/report_thread.h"

namespace spillway {
namespace {

constexpr size_t most_ids = size_t{std::numeric_limits<SiteId>::max()} + 1;

const Frame* frame_of_backward_pass() {
  static const auto* const frame = new Frame{.kind = Frame::Kind::backward};
  return frame;
}

template <class Word>
void append_bytes(std::string& key, std::span<const Word> words) {
  key.append(reinterpret_cast<const char*>(words.data()), words.size_bytes());
}

}  // namespace

CallSites::CallSites(std::optional<unsigned> depth)
    : walker(depth.value_or(0)),
      depth_(depth.value_or(0)),
      is_waiting_to_start_(!depth),
      stacks_(other_sites + 1) {
  static const auto* const early = new Frame{.kind = Frame::Kind::unrecorded};
  static const auto* const late =
      new Frame{.kind = Frame::Kind::unrecorded, .symbol = "after the first backward pass"};
  // In this order, the stacks get the ids of the three `unrecorded` constants.
  intern({early});
  intern({early, frame_of_backward_pass()});
  intern({late});
}

/// The calling thread must not load libunwind. `dlopen` waits for any library constructor that is
/// running, and that constructor may be waiting for a lock of the program's that the caller holds.
/// So the report thread loads libunwind, and the compiler's unwinder walks the stacks until then.
void CallSites::start_if_automatic() {
  if (!is_waiting_to_start_.exchange(false)) return;
  walker.deepen(automatic_depth);
  depth_ = automatic_depth;
  const auto load_once = [this, is_done = false](bool /*is_ready*/) mutable {
    if (!std::exchange(is_done, true)) walker.use_libunwind();
    return report_thread::Wait{};
  };
  report_thread::add(load_once, "stacks will be recorded with the slower unwinder");
}

/// PyTorch names its autograd threads before they do any work, so the caller may cache the answer.
bool CallSites::has_the_name_of_an_autograd_thread() noexcept {
  std::array<char, 17> name{};
  prctl(PR_GET_NAME, name.data());
  return std::string_view(name.data()).starts_with("pt_autograd");
}

SiteId CallSites::record() {
  CallStack stack;
  return record(stack);
}

SiteId CallSites::record(CallStack& frames) {
  StackParts parts{.backward = is_in_backward_pass() ? frame_of_backward_pass() : nullptr};
  // `refresh` and `walk` each take a `ForkGuard` too. Nested in this one, theirs cost almost
  // nothing.
  const ForkGuard no_fork;
  walker.refresh();
  std::span<const Address> addresses = walker.walk(frames);
  const LockGuard locked(walker.lock);
  const std::uint64_t changes = walker.modules.changes().total();
  if (std::exchange(modules_seen_, changes) != changes) on_modules_changed();
  // Drop Spillway's own frames.
  while (!addresses.empty() && own_module_->holds(addresses.front()))
    addresses = addresses.subspan(1);
  parts.addresses = addresses.first(std::min<size_t>(addresses.size(), depth_));
  parts.range = Ranges::current();
  if (python_ != nullptr) parts.calls = python_->walk(calls_);
  for (size_t at = 0; at < parts.calls.size(); ++at) {
    python_stack_[at] = python_frames_.frame_of(*python_, parts.calls[at], has_free_id());
    if (python_stack_[at] == nullptr) return other_sites;
  }
  parts.python = std::span(python_stack_).first(parts.calls.size());
  return look_up(parts);
}

void CallSites::on_modules_changed() {
  // The address of any of Spillway's variables finds its module.
  own_module_ = walker.modules.around(reinterpret_cast<Address>(&most_ids));
  by_addresses_.clear();
  file_of_.clear();
  python_ = walker.find_python();
  if (python_ == nullptr || python_->is_supported()) return;
  why_no_python_ = "stacks will have no frames of Python " + python_->version() +
                   ", because Spillway can read frames only from CPython 3.10 to 3.14";
  WARN_ONCE("%s", why_no_python_.c_str());
}

SiteId CallSites::look_up(StackParts& parts) {
  key_.clear();
  append_bytes(key_, parts.addresses);
  append_bytes(key_, parts.python);
  append_bytes<const void*>(key_, std::array<const void*, 2>{parts.backward, parts.range});
  if (const auto known = by_addresses_.find(key_); known != by_addresses_.end())
    return known->second;
  std::vector<const Frame*> frames = merge_frames(parts);
  // NVTX ranges multiply the number of distinct stacks. Once half of the ids are taken, record new
  // stacks without their ranges, so that ids remain for code that hasn't been seen yet.
  if (stacks_.size() >= most_ids / 2 && !sites_.contains(frames)) {
    parts.range = nullptr;
    frames = merge_frames(parts);
  }
  const SiteId site = intern(std::move(frames));
  if (by_addresses_.size() < most_ids) by_addresses_.emplace(key_, site);
  return site;
}

/// Returns one stack, innermost first. Each group of Python frames goes just before the
/// machine-code frame of the interpreter loop that runs the group. Python frames whose loop wasn't
/// recorded follow the last machine-code frame. The backward-pass marker and the NVTX ranges come
/// last.
std::vector<const Frame*> CallSites::merge_frames(const StackParts& parts) {
  std::vector<const Frame*> frames;
  size_t next = 0;
  const auto add_calls_of_one_loop = [&] {
    for (bool is_done = false; !is_done && next < parts.calls.size(); ++next) {
      if (parts.python[next]->offset > 0) frames.push_back(parts.python[next]);
      is_done = parts.calls[next].is_entry;
    }
  };
  for (const Address address : parts.addresses) {
    if (python_ != nullptr && python_->is_evaluating(address)) add_calls_of_one_loop();
    // A return address points to the instruction after the call, which may belong to another line
    // or function. Subtracting 1 gives an address inside the call.
    frames.push_back(frame_at(address - 1));
  }
  while (next < parts.calls.size()) add_calls_of_one_loop();
  if (parts.backward != nullptr) frames.push_back(parts.backward);
  for (const Range* range = parts.range; range != nullptr; range = range->outer) {
    frames.push_back(&range->frame);
  }
  frames.shrink_to_fit();
  return frames;
}

bool CallSites::has_free_id() const noexcept { return stacks_.size() < most_ids; }

SiteId CallSites::intern(std::vector<const Frame*> frames) {
  if (const auto known = sites_.find(frames); known != sites_.end()) return known->second;
  if (!has_free_id()) return other_sites;

  const auto site = static_cast<SiteId>(stacks_.size());
  stacks_.emplace_back();
  stacks_.back() = sites_.emplace(std::move(frames), site).first->first;
  return site;
}

/// Returns the frame for a code address, adding the frame if it is new. Returns null if it is new
/// and all site ids are taken, as no stack could use it then.
const Frame* CallSites::frame_at(Address address) {
  const Module* module = walker.modules.around(address);
  Frame frame{.offset = address};
  if (module != nullptr) {
    const ModuleFile*& file = file_of_[module];
    if (file == nullptr) file = &*files_.insert(module->file()).first;
    frame = {.module = file, .offset = address - module->bias};
  }
  const std::pair key(frame.module, frame.offset);
  if (const auto known = frames_.find(key); known != frames_.end()) return &known->second;
  if (!has_free_id()) return nullptr;
  if (module != nullptr) frame.symbol = module->symbol_at(address);
  return &frames_.emplace(key, std::move(frame)).first->second;
}

Stack CallSites::stack_of(SiteId site) {
  const LockGuard locked(walker.lock);
  return stacks_.at(site);
}

std::string CallSites::why_no_python() {
  const LockGuard locked(walker.lock);
  return why_no_python_;
}

}  // namespace spillway
