#include "report/stacks/stack_walker.h"

#include <dlfcn.h>
#include <unwind.h>

#include "pools/base/no_cancellation.h"

namespace spillway {

namespace {

struct Libunwind {
  int (*backtrace)(void** frames, int most) = nullptr;
  std::string why_not;
};

/// Loads libunwind on the first call. RTLD_LOCAL is essential: libunwind also exports the
/// `_Unwind_*` functions, and if loaded globally it would take over the program's C++ exceptions.
///
/// A lock around `dlopen` could deadlock (see `load_libunwind`). So several threads may load the
/// library at once, and the first result to be published wins.
const Libunwind& libunwind() {
  static constinit std::atomic<const Libunwind*> loaded{nullptr};
  if (const Libunwind* known = loaded) return *known;
  auto found = std::make_unique<Libunwind>();
  // libunwind crashes under ThreadSanitizer: it locks a mutex as a thread exits, after the
  // sanitizer has freed its state for that thread.
  const bool is_sanitized = dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr;
  if (void* library = is_sanitized ? nullptr : dlopen("libunwind.so.8", RTLD_NOW | RTLD_LOCAL)) {
    found->backtrace =
        reinterpret_cast<decltype(found->backtrace)>(dlsym(library, "unw_backtrace"));
  }
  if (found->backtrace == nullptr) {
    const char* error = is_sanitized ? "it would crash ThreadSanitizer" : dlerror();
    found->why_not =
        std::string("libunwind can't be loaded (") + (error != nullptr ? error : "") + ')';
  }
  const Libunwind* first = nullptr;
  return loaded.compare_exchange_strong(first, found.get()) ? *found.release() : *first;
}

}  // namespace

void StackWalker::load_libunwind() { libunwind(); }

StackWalker::StackWalker(unsigned depth) {
  deepen(depth);
  if (depth > 0) use_libunwind();
}

void StackWalker::deepen(unsigned depth) noexcept {
  most_frames_ = std::max(depth + CallStack::most_own_frames, CallStack::frames_to_identify);
}

void StackWalker::use_libunwind() noexcept {
  try {
    // A child that was forked during `dlopen` would inherit a half-loaded library.
    const ForkGuard no_fork;
    const Libunwind& loaded = libunwind();
    const LockGuard locked(lock);
    unw_backtrace_ = loaded.backtrace;
    why_slow_ = loaded.why_not;
  } catch (const std::exception&) {
    // The compiler's unwinder gives the same stacks.
  }
}

void StackWalker::refresh() {
  with_modules_locked([this](ModuleChanges changes) {
    if (changes.total() == changes_seen_) return;
    const LockGuard locked(lock);
    // libunwind caches each frame's layout by code address, and that cache can't be flushed. So
    // once different code occupies an address, use the compiler's unwinder from then on.
    if (modules.refresh(changes) && unw_backtrace_.exchange(nullptr) != nullptr) {
      why_slow_ =
          "a library was loaded at the address of an unloaded one, which makes libunwind's cache "
          "stale";
    }
    changes_seen_ = changes.total();
  });
}

std::span<const Address> StackWalker::walk(CallStack& stack, CodeRange last) {
  struct Walk {
    CallStack& stack;
    size_t most;
    CodeRange last;
  } state{stack, most_frames_, last};
  const auto add_frame = [](_Unwind_Context* context, void* argument) {
    const Walk& walk = *static_cast<Walk*>(argument);
    const Address frame = _Unwind_GetIP(context);
    if (walk.stack.count == walk.most || frame == 0) return _URC_END_OF_STACK;
    walk.stack.frames[walk.stack.count++] = frame;
    return walk.last.holds(frame) ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  // libunwind tests an address by writing from it to a pipe, and `write` is a cancellation point.
  const NoCancellation no_cancellation;
  const ForkGuard no_fork;  // Both unwinders read the loader's list of modules.
  if (const auto backtrace = unw_backtrace_.load(); stack.count == 0 && backtrace != nullptr) {
    auto** frames = reinterpret_cast<void**>(stack.frames.data());
    stack.count = static_cast<size_t>(std::max(backtrace(frames, static_cast<int>(state.most)), 0));
  } else if (stack.count == 0) {
    _Unwind_Backtrace(add_frame, &state);
  }
  return {stack.frames.data(), stack.count};
}

PythonInterpreter* StackWalker::find_python() {
  if (python_ == nullptr || !python_->is_loaded(modules)) {
    python_ = PythonInterpreter::find(modules, lock);
  }
  return python_;
}

std::string StackWalker::why_slow() {
  const LockGuard locked(lock);
  return why_slow_;
}

}  // namespace spillway
