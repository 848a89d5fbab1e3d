// Records the call stacks from which the program allocates. Each distinct stack is a call site: it
// is stored once, and blocks refer to it by a 16-bit `SiteId`. A stack combines machine-code
// frames, Python frames and the open NVTX ranges.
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
  /// Stands for every new stack once all ids are taken, and in reports for the sum of the sites
  /// that aren't listed. It has no frames.
  static constexpr SiteId other_sites = 1;

  // The sites of memory that is allocated before stack recording starts. PyTorch's tensors are
  // still told apart by when they were allocated, which needs no stack: before the first backward
  // pass, during a backward pass, or after the first one.
  static constexpr SiteId unrecorded = 2;
  static constexpr SiteId unrecorded_in_backward = 3;
  static constexpr SiteId unrecorded_after_backward = 4;

  /// How many machine-code frames are recorded under SPILLWAY_STACKS=auto.
  static constexpr unsigned automatic_depth = 32;

  /// The limit on Python frames is independent of the depth, because the program's own line often
  /// lies beyond many frames of a framework.
  static constexpr size_t most_python_frames = 128;

  /// `depth` is the number of machine-code frames to record. With 0, nothing is recorded and
  /// libunwind isn't loaded. An empty `depth` means SPILLWAY_STACKS=auto, which acts like 0 until
  /// `start_if_automatic` is called.
  explicit CallSites(std::optional<unsigned> depth);

  /// Starts recording stacks under SPILLWAY_STACKS=auto, and otherwise does nothing. Called when a
  /// device runs out of memory.
  void start_if_automatic();

  /// Returns whether the calling thread is one of PyTorch's autograd threads, which run the
  /// backward pass.
  static bool is_in_backward_pass() noexcept {
    static constinit thread_local std::optional<bool> is_autograd;
    if (!is_autograd) [[unlikely]] {
      is_autograd = has_the_name_of_an_autograd_thread();
    }
    return *is_autograd;
  }

  /// Returns the site of the code that has called into Spillway, or `no_site` if stacks aren't
  /// being recorded. The caller must hold none of Spillway's locks, as this takes the loader's
  /// lock.
  SiteId here() { return is_recording() ? record() : no_site; }

  /// The same, but reuses `stack` if it has already been walked for this request.
  SiteId here(CallStack& stack) { return is_recording() ? record(stack) : no_site; }

  Stack stack_of(SiteId site);

  bool is_recording() const noexcept { return depth_.load(std::memory_order_relaxed) > 0; }

  /// Returns a note for the report if the process runs a Python whose frames can't be read, or else
  /// an empty string.
  std::string why_no_python();

  StackWalker walker;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  /// The parts of the calling thread's stack, before `merge_frames` combines them.
  struct StackParts {
    std::span<const Address> addresses;
    std::span<const PythonCall> calls;
    std::span<const Frame* const> python;  ///< The frame for each of `calls`.
    const Frame* backward = nullptr;
    const Range* range = nullptr;
  };

  static bool has_the_name_of_an_autograd_thread() noexcept;

  /// Not inlined, so that the large `CallStack` takes stack space only while stacks are recorded.
  [[gnu::noinline]] SiteId record();
  SiteId record(CallStack& frames);

  /// Resets everything that depends on code addresses, after a library was loaded or unloaded.
  void on_modules_changed() REQUIRES(walker.lock);

  /// Returns the site for `parts`, from the cache `by_addresses_` if possible.
  SiteId look_up(StackParts& parts) REQUIRES(walker.lock);
  std::vector<const Frame*> merge_frames(const StackParts& parts) REQUIRES(walker.lock);

  /// Returns the id of the stack `frames`, adding the stack if it is new. Returns `other_sites` if
  /// it is new and no id is left.
  SiteId intern(std::vector<const Frame*> frames) REQUIRES(walker.lock);
  const Frame* frame_at(Address address) REQUIRES(walker.lock);
  bool has_free_id() const noexcept REQUIRES(walker.lock);

  std::atomic<unsigned> depth_;
  std::atomic<bool> is_waiting_to_start_;

  // These members are valid only until a module (the executable or a library) is loaded or
  // unloaded.
  std::uint64_t modules_seen_ GUARDED_BY(walker.lock) = 0;
  const Module* own_module_ GUARDED_BY(walker.lock) = nullptr;
  PythonInterpreter* python_ GUARDED_BY(walker.lock) = nullptr;
  std::unordered_map<std::string, SiteId, Hash, std::equal_to<>> by_addresses_
      GUARDED_BY(walker.lock);
  std::map<const Module*, const ModuleFile*> file_of_ GUARDED_BY(walker.lock);

  // Scratch space. It is kept here because the calling thread's stack may be small.
  std::array<PythonCall, most_python_frames> calls_ GUARDED_BY(walker.lock);
  std::array<const Frame*, most_python_frames> python_stack_ GUARDED_BY(walker.lock){};
  std::string key_ GUARDED_BY(walker.lock);

  std::string why_no_python_ GUARDED_BY(walker.lock);
  PythonFrames python_frames_ GUARDED_BY(walker.lock);
  std::set<ModuleFile> files_ GUARDED_BY(walker.lock);
  std::map<std::pair<const ModuleFile*, Address>, Frame> frames_ GUARDED_BY(walker.lock);
  std::map<std::vector<const Frame*>, SiteId> sites_ GUARDED_BY(walker.lock);
  std::vector<Stack> stacks_ GUARDED_BY(walker.lock);  ///< Indexed by `SiteId`.
};

}  // namespace spillway
