// Libraries whose requests are treated in their own way, and how to tell that one is calling.
#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "interpose/callers/arenas.h"
#include "interpose/callers/first_refusals.h"
#include "interpose/callers/linked_nccl.h"
#include "interpose/settings/settings.h"
#include "report/stacks/stack_walker.h"

namespace spillway {

enum class Caller : std::uint8_t {
  other,
  pytorch,
  pytorch_plugin,  ///< A pluggable allocator, which gives PyTorch's cache its segments.
  cupy,
  cupy_dlpack,
  numba,
  jax_at_start,  ///< JAX, while it creates its devices.
  onnx_runtime,
  nccl,
  communication
};

/// The return address of this thread's latest hooked call.
inline constinit thread_local Address hook_caller = 0;

class Callers {
 public:
  /// What the libraries on a stack mean for a request.
  struct Identity {
    Caller caller = Caller::other;  ///< The innermost one that is known.
    std::optional<Mode> mode;       ///< By the innermost rule that has one.
    bool resident = false;

    /// Where another library stands between the caller and the driver, as one that wraps
    /// `cudaMalloc` does, this is a hash of the caller's frames. Otherwise it is 0.
    std::uint64_t site_above_wrapper = 0;
  };

  Callers(const Settings& settings, StackWalker& walker);

  /// False if the cache may serve any request, whoever makes it.
  bool needs_caller() const noexcept { return needs_caller_.load(std::memory_order_relaxed); }

  /// Whether this request's caller must be identified before the cache serves it. This goes by
  /// `hook_caller` and the size, and walks no stack.
  bool may_have_options(size_t bytes);

  /// These walk the stack only if a library that is known, or has a rule, is loaded. If the options
  /// allow a first refusal, `FirstRefusals::note` must follow.
  AllocOptions options_for(CallStack& stack, int device, size_t bytes, Call call = Call::plain);
  Identity identify(CallStack& stack);
  Caller identify() {
    CallStack stack;
    return identify(stack).caller;
  }

  /// The loaded libraries that serve the program from a cache of their own: for each one's path,
  /// the name of its framework.
  std::map<std::string, std::string> frameworks();
  std::vector<std::string> unmatched_patterns() const;
  FirstRefusals& first_refusals() noexcept { return first_refusals_; }

  /// PyTorch asks how much is free for its error message, and so only once it has given up.
  void note_free_memory_query();

  /// For a call that may be making JAX's or TensorFlow's arena. It goes by `hook_caller`.
  void note_possible_arena();

 private:
  struct Known {
    CodeRange code;
    Identity identity;
  };

  /// What the loaded modules mean for requests.
  struct Loaded {
    std::vector<Known> known;
    std::vector<CodeRange> relays;
    std::vector<std::pair<CodeRange, arenas::Owner>> arena_owners;
    CodeRange program;
    CodeRange own;
    CodeRange torch_cuda;
    bool any_is_built_in = false;
    bool has_numba = false;

    /// Every request of a library with a cache is a multiple of this. 0 if there is none.
    size_t cache_unit = 0;

    size_t modules_read = 0;
    std::uint64_t unloads = 0;
  };

  void follow_modules() EXCLUDES(walker_.lock);
  void add_module(const Module& module) REQUIRES(walker_.lock);

  /// Finds a wrapper or a pluggable allocator among the frames between the caller and the hook.
  static void look_below_caller(const Loaded& loaded, Identity& found,
                                std::span<const Address> frames);
  Identity identity_of(const Module& module);
  Caller caller_in_python() REQUIRES(walker_.lock);

  /// How often the caller empties a cache and asks again.
  unsigned retries_of(Caller caller) const noexcept;

  const Settings& settings_;
  StackWalker& walker_;
  std::vector<std::atomic<bool>> matched_;  ///< For each rule.
  bool pytorch_has_a_cache_;
  bool settings_need_the_caller_;
  std::atomic<bool> needs_caller_;
  FirstRefusals first_refusals_;

  std::atomic<std::uint64_t> modules_seen_{0};
  // These spare a request the lock where no library of such a kind is loaded.
  std::atomic<bool> any_matters_{false};
  std::atomic<bool> any_has_a_cache_{false};
  std::atomic<bool> any_has_an_arena_{false};
  Loaded loaded_ GUARDED_BY(walker_.lock);
  /// Null unless a library is loaded that is known by its Python frames.
  PythonInterpreter* python_ GUARDED_BY(walker_.lock) = nullptr;
};

}  // namespace spillway
