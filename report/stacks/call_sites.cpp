#include "report/stacks/call_sites.h"

#include <sys/prctl.h>

#include <utility>

#include "report/base/background_thread.h"
#include "report/base/log.h"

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
  intern({early});
  intern({early, frame_of_backward_pass()});
  intern({late});
}

/// The caller may hold a lock of the program's, for which a library's constructor may be waiting.
/// So another thread loads libunwind, and until then the compiler's unwinder walks the stacks.
void CallSites::start_if_automatic() {
  if (!is_waiting_to_start_.exchange(false)) return;
  walker.deepen(automatic_depth);
  depth_ = automatic_depth;
  const auto load_once = [this, is_done = false](bool /*is_ready*/) mutable {
    if (!std::exchange(is_done, true)) walker.use_libunwind();
    return background::Wait{};
  };
  background::add(load_once, "stacks are recorded slowly");
}

/// PyTorch names these threads before they do any work.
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
  Running running{.backward = is_in_backward_pass() ? frame_of_backward_pass() : nullptr};
  const ForkGuard no_fork;  // The two that nest in it then cost nothing.
  walker.refresh();
  std::span<const Address> native = walker.walk(frames);
  const LockGuard locked(walker.lock);
  const std::uint64_t changes = walker.modules.changes().total();
  if (std::exchange(modules_seen_, changes) != changes) follow_modules();
  while (!native.empty() && own_module_->holds(native.front())) native = native.subspan(1);
  running.native = native.first(std::min<size_t>(native.size(), depth_));
  running.range = Ranges::current();
  if (python_ != nullptr) running.calls = python_->walk(calls_);
  for (size_t at = 0; at < running.calls.size(); ++at) {
    python_stack_[at] = python_frames_.frame_of(*python_, running.calls[at], has_room());
    if (python_stack_[at] == nullptr) return other_sites;
  }
  running.python = std::span(python_stack_).first(running.calls.size());
  return look_up(running);
}

void CallSites::follow_modules() {
  own_module_ = walker.modules.around(reinterpret_cast<Address>(&most_ids));
  by_addresses_.clear();
  file_of_.clear();
  python_ = walker.find_python();
  if (python_ == nullptr || python_->is_supported()) return;
  why_no_python_ = "stacks have no frames of Python " + python_->version() +
                   ", as Spillway reads those of CPython 3.10 to 3.14 with the GIL";
  WARN_ONCE("%s", why_no_python_.c_str());
}

SiteId CallSites::look_up(Running& running) {
  key_.clear();
  append_bytes(key_, running.native);
  append_bytes(key_, running.python);
  append_bytes<const void*>(key_, std::array<const void*, 2>{running.backward, running.range});
  if (const auto known = by_addresses_.find(key_); known != by_addresses_.end())
    return known->second;
  std::vector<const Frame*> frames = weave(running);
  // Ranges multiply the stacks, and mustn't take the ids that further code will need.
  if (stacks_.size() >= most_ids / 2 && !sites_.contains(frames)) {
    running.range = nullptr;
    frames = weave(running);
  }
  const SiteId site = intern(std::move(frames));
  if (by_addresses_.size() < most_ids) by_addresses_.emplace(key_, site);
  return site;
}

/// Python's frames go before the native loop that runs them, or else after the last native frame.
std::vector<const Frame*> CallSites::weave(const Running& running) {
  std::vector<const Frame*> frames;
  size_t next = 0;
  const auto add_calls_of_one_loop = [&] {
    for (bool is_done = false; !is_done && next < running.calls.size(); ++next) {
      if (running.python[next]->offset > 0) frames.push_back(running.python[next]);
      is_done = running.calls[next].is_entry;
    }
  };
  for (const Address address : running.native) {
    if (python_ != nullptr && python_->is_evaluating(address)) add_calls_of_one_loop();
    // A return address is that of the next instruction, which may be of another line or function.
    frames.push_back(frame_at(address - 1));
  }
  while (next < running.calls.size()) add_calls_of_one_loop();
  if (running.backward != nullptr) frames.push_back(running.backward);
  for (const Range* range = running.range; range != nullptr; range = range->outer) {
    frames.push_back(&range->frame);
  }
  frames.shrink_to_fit();
  return frames;
}

bool CallSites::has_room() const noexcept { return stacks_.size() < most_ids; }

SiteId CallSites::intern(std::vector<const Frame*> frames) {
  if (const auto known = sites_.find(frames); known != sites_.end()) return known->second;
  if (!has_room()) return other_sites;

  const auto site = static_cast<SiteId>(stacks_.size());
  stacks_.emplace_back();
  stacks_.back() = sites_.emplace(std::move(frames), site).first->first;
  return site;
}

/// Null for a new frame once no stack can be added.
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
  if (!has_room()) return nullptr;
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
