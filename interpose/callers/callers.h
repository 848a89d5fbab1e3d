// Identifies which library is making a request (the "caller"), and turns that into the request's
// options. Some callers need special treatment. For example, PyTorch should empty its own cache
// before anything spills, and NCCL's buffers must never spill. SPILLWAY_RULES lets the user add
// more. Callers are recognised by the loaded modules that the stack's return addresses lie in.
#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "interpose/callers/arenas.h"
#include "interpose/callers/first_refusals.h"
#include "interpose/callers/linked_nccl.h"
#include "interpose/settings/settings.h"
#include "report/stacks/frame.h"
#include "report/stacks/stack_walker.h"

namespace spillway {

enum class Caller : std::uint8_t {
  other,
  pytorch,
  pytorch_plugin,  ///< A pluggable allocator, which gives PyTorch's cache its segments.
  cupy,

  /// CuPy, while it exports an array through DLPack.
  cupy_dlpack,
  numba,
  jax_at_start,  ///< JAX, while it creates its devices.
  onnx_runtime,
  nccl,

  /// UCX, NVSHMEM or MPI.
  communication
};

/// The return address of this thread's latest hooked call, which shows the direct caller without a
/// stack walk. Hooks that are defined with SPILLWAY_INLINE_HOOK may leave it unchanged.
inline constinit thread_local Address hook_caller = 0;

class Callers {
 public:
  /// What the libraries on a stack mean for a request.
  struct Identity {
    /// The innermost known library on the stack.
    Caller caller = Caller::other;

    /// The mode of the innermost library on the stack that has a rule with a mode.
    std::optional<Mode> mode;

    /// Whether the memory must stay on the device, and never spill.
    bool resident = false;

    /// Nonzero if a wrapper, such as a library that interposes `cudaMalloc`, is between a retrying
    /// caller and the driver. The value is a hash of the caller's innermost frames, which lets
    /// `FirstRefusals` tell the wrapper's retries from the caller's.
    std::uint64_t site_above_wrapper = 0;
  };

  Callers(const Settings& settings, StackWalker& walker);

  /// Returns false if Spillway's cache may serve every request without identifying its caller. This
  /// is cheap enough for the fast path.
  bool needs_caller() const noexcept { return needs_caller_.load(std::memory_order_relaxed); }

  /// Returns whether this request's caller must be identified before Spillway's cache may serve it.
  /// This is a filter that uses `hook_caller` and the size, and doesn't walk the stack.
  bool must_identify_caller(size_t bytes);

  /// Returns the options for a request, from its caller, the thread's mode scope and the settings.
  /// Unless the result's `refusal` is `never`, the request's outcome must afterwards be passed to
  /// `FirstRefusals::note` or `note_handle`.
  ///
  /// This and `identify` walk the stack only if a known library, or one that a rule matches, is
  /// loaded. Both take the dynamic loader's lock, which comes before Spillway's locks in the lock
  /// order.
  AllocOptions options_for(CallStack& stack, int device, size_t bytes, Call call = Call::plain);
  Identity identify(CallStack& stack);
  Caller identify() {
    CallStack stack;
    return identify(stack).caller;
  }

  /// Returns the loaded libraries that serve the program from a cache of their own, as a map from
  /// each library's path to its framework's name.
  std::map<std::string, std::string> frameworks();

  /// Returns whether a recorded stack is that of a request for a segment of PyTorch's cache.
  bool is_of_pytorchs_cache(Stack stack) const noexcept;

  /// Returns the patterns of SPILLWAY_RULES that have matched no loaded module so far.
  std::vector<std::string> unmatched_patterns() const;
  FirstRefusals& first_refusals() noexcept { return first_refusals_; }

  /// Called for `cuMemGetInfo`. After a refusal, PyTorch makes that call only to word its
  /// out-of-memory error, so the call shows that PyTorch isn't going to retry.
  void note_free_memory_query();

  /// Called for driver calls with which JAX or TensorFlow may size or allocate its arena. Tells
  /// arenas.h if `hook_caller` lies in one of those frameworks.
  void note_possible_arena();

 private:
  /// The code of a library that is known or that a rule matches.
  struct Known {
    CodeRange code;
    Identity identity;
  };

  /// What has been learnt from the loaded modules. It is rebuilt whenever a module is unloaded.
  struct Loaded {
    std::vector<Known> known;

    /// Libraries that only pass calls on to the driver, such as the CUDA runtime.
    std::vector<CodeRange> relays;
    std::vector<std::pair<CodeRange, arenas::Owner>> arena_owners;
    CodeRange program;
    CodeRange own;  ///< Spillway's code.
    CodeRange torch_cuda;

    /// Whether any entry of `known` is a library that Spillway recognises without a rule.
    bool any_is_built_in = false;
    bool has_numba = false;

    /// Every request from a loaded framework's cache is a multiple of this size, so requests of
    /// other sizes need no stack walk. It is 0 if no such framework is loaded.
    size_t cache_unit = 0;

    size_t modules_read = 0;
    std::uint64_t unloads = 0;
  };

  /// Brings `loaded_` and the flags that summarise it up to date with the loader's list of modules.
  void refresh_modules() EXCLUDES(walker_.lock);
  void add_module(const Module& module) REQUIRES(walker_.lock);

  /// Examines the frames between `found.caller` and the hook. If they include a wrapper, this sets
  /// `found.site_above_wrapper`. If they include PyTorch's pluggable allocator, it also changes
  /// `found.caller` to `pytorch_plugin`.
  static void detect_wrapper(const Loaded& loaded, Identity& found,
                             std::span<const Address> frames);
  Identity identity_of(const Module& module);

  /// Identifies Numba, or JAX at start-up, from the thread's innermost Python frames.
  Caller caller_in_python() REQUIRES(walker_.lock);

  /// Returns how many times the caller frees memory of its own and retries after an out-of-memory
  /// error, or 0 under SPILLWAY_REFUSE_FIRST=off.
  unsigned retries_of(Caller caller) const noexcept;

  const Settings& settings_;
  StackWalker& walker_;

  /// For each rule, whether it has matched any module.
  std::vector<std::atomic<bool>> matched_;
  bool pytorch_has_a_cache_;
  bool settings_need_the_caller_;
  std::atomic<bool> needs_caller_;
  FirstRefusals first_refusals_;

  std::atomic<std::uint64_t> modules_seen_{0};
  // These summarise `loaded_`, so that a request can skip the lock if no such library is loaded.
  std::atomic<bool> can_identify_any_{false};
  std::atomic<bool> any_has_a_cache_{false};
  std::atomic<bool> any_has_an_arena_{false};
  Loaded loaded_ GUARDED_BY(walker_.lock);
  /// Null unless Numba, JAX or TensorFlow is loaded, as Python's frames are needed for no other.
  PythonInterpreter* python_ GUARDED_BY(walker_.lock) = nullptr;
};

}  // namespace spillway
