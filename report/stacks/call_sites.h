// The stacks from which requests come, each kept once.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <unordered_map>

#include "pools/core/block.h"
#include "report/stacks/python_frames.h"
#include "report/stacks/ranges.h"
#include "report/stacks/stack_walker.h"

namespace spillway {

class CallSites {
 public:
  /// For all the stacks that come once every other id is taken. It has no frames.
  static constexpr SiteId other_sites = 1;

  // For what is allocated before stacks start. PyTorch's tensors are told apart by when they were
  // made, which needs no stack: before the first backward pass, in such a pass, or after the first.
  static constexpr SiteId unrecorded = 2;
  static constexpr SiteId unrecorded_in_backward = 3;
  static constexpr SiteId unrecorded_after_backward = 4;

  /// The native frames of SPILLWAY_STACKS=auto.
  static constexpr unsigned automatic_depth = 32;

  /// Whatever the depth: the program's own line often lies beyond many frames of a framework.
  static constexpr size_t most_python_frames = 128;

  /// `depth` counts native frames. With 0, it records and loads nothing. With none, as for
  /// SPILLWAY_STACKS=auto, it does the same until `start_if_automatic`.
  explicit CallSites(std::optional<unsigned> depth);

  /// For when a device has run short.
  void start_if_automatic();

  /// Whether this is one of the threads in which PyTorch runs the backward pass.
  static bool is_in_backward_pass() noexcept {
    static constinit thread_local std::optional<bool> is_autograd;
    if (!is_autograd) [[unlikely]] {
      is_autograd = has_the_name_of_an_autograd_thread();
    }
    return *is_autograd;
  }

  /// The site of whoever has called the library.
  SiteId here() { return is_recording() ? record() : no_site; }
  SiteId here(CallStack& stack) { return is_recording() ? record(stack) : no_site; }

  Stack stack_of(SiteId site);

  bool is_recording() const noexcept { return depth_.load(std::memory_order_relaxed) > 0; }

  /// Why stacks lack Python's frames, if Python is running and they do.
  std::string why_no_python();

  StackWalker walker;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  /// What a thread is running, before it is woven into one stack.
  struct Running {
    std::span<const Address> native;
    std::span<const PythonCall> calls;
    std::span<const Frame* const> python;  ///< One for each of `calls`.
    const Frame* backward = nullptr;
    const Range* range = nullptr;
  };

  static bool has_the_name_of_an_autograd_thread() noexcept;
  [[gnu::noinline]] SiteId record();  ///< So that its `CallStack` is in no caller's frame.
  SiteId record(CallStack& frames);
  void follow_modules() REQUIRES(walker.lock);
  SiteId look_up(Running& running) REQUIRES(walker.lock);
  std::vector<const Frame*> weave(const Running& running) REQUIRES(walker.lock);
  SiteId intern(std::vector<const Frame*> frames) REQUIRES(walker.lock);
  const Frame* frame_at(Address address) REQUIRES(walker.lock);
  bool has_room() const noexcept REQUIRES(walker.lock);

  std::atomic<unsigned> depth_;
  std::atomic<bool> is_waiting_to_start_;

  // These hold only while the modules stay where they are.
  std::uint64_t modules_seen_ GUARDED_BY(walker.lock) = 0;
  const Module* own_module_ GUARDED_BY(walker.lock) = nullptr;
  PythonInterpreter* python_ GUARDED_BY(walker.lock) = nullptr;
  std::unordered_map<std::string, SiteId, Hash, std::equal_to<>> by_addresses_
      GUARDED_BY(walker.lock);
  std::map<const Module*, const ModuleFile*> file_of_ GUARDED_BY(walker.lock);

  // Scratch space, which would be much for a thread's stack.
  std::array<PythonCall, most_python_frames> calls_ GUARDED_BY(walker.lock);
  std::array<const Frame*, most_python_frames> python_stack_ GUARDED_BY(walker.lock){};
  std::string key_ GUARDED_BY(walker.lock);

  std::string why_no_python_ GUARDED_BY(walker.lock);
  PythonFrames python_frames_ GUARDED_BY(walker.lock);
  std::set<ModuleFile> files_ GUARDED_BY(walker.lock);
  std::map<std::pair<const ModuleFile*, Address>, Frame> frames_ GUARDED_BY(walker.lock);
  std::map<std::vector<const Frame*>, SiteId> sites_ GUARDED_BY(walker.lock);
  std::vector<Stack> stacks_ GUARDED_BY(walker.lock);  ///< By id.
};

}  // namespace spillway
