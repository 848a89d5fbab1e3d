// The CPython interpreter in this process, if there is one, and the calling thread's frames in it.
//
// Nothing here takes the GIL: PyTorch allocates with a lock of its own held, for which a thread
// that has the GIL may be waiting. A thread's own frames can't change while it is in a native call,
// and the names in a code object never do.
#pragma once

#include <unistd.h>

#include <atomic>
#include <optional>

#include "pools/base/spin_lock.h"
#include "report/stacks/modules.h"
#include "report/stacks/python_layout.h"

namespace spillway {

/// A Python string's characters, in place.
struct PythonText {
  std::string_view bytes;
  unsigned width = 1;  ///< Of a character: 1, 2 or 4.

  std::string utf8() const;
};

/// One running frame. It points into the interpreter's memory.
struct PythonCall {
  const void* code = nullptr;
  int instruction = 0;   ///< In bytes.
  bool is_entry = true;  ///< Called from native code, so it is the last of its evaluation loop.
};

struct PythonCode {
  PythonText file;
  PythonText name;
  std::string_view line_table;
  int first_line = 0;
};

class PythonInterpreter {
 public:
  /// Null if no module is CPython. The result is never freed. `lock` is held for every other call.
  static PythonInterpreter* find(const Modules& modules, SpinLock& lock);

  /// Such as "3.12.1".
  const std::string& version() const noexcept { return version_; }
  bool is_supported() const noexcept { return layout_.has_value(); }
  bool is_loaded(const Modules& modules) const noexcept;

  /// Fills `calls` with this thread's frames, innermost first, and returns the part that it used.
  std::span<PythonCall> walk(std::span<PythonCall> calls);

  PythonCode code_of(const PythonCall& call) const noexcept;
  int line_of(const PythonCall& call) const;

  /// Whether a native frame is the loop that runs Python's frames.
  bool is_evaluating(Address address) const noexcept { return address - loop_ < loop_size_; }

 private:
  PythonInterpreter(const Module& module, SpinLock& lock);

  bool may_read_frames();
  PythonText text_of(const char* string) const noexcept;
  static int register_at_exit(void* self);
  static void* at_exit(void* self, void* arguments);

  /// Of CPython's, by their names less "Py".
  struct Functions {
    const char* (*get_version)() = nullptr;
    int (*is_initialized)() = nullptr;
    int (*is_finalizing)() = nullptr;
    const char* (*this_thread_state)() = nullptr;
    int (*addr_to_line)(const void* code, int instruction) = nullptr;
    int (*add_pending_call)(int (*call)(void*), void* argument) = nullptr;
    void* (*import_module)(const char* name) = nullptr;
    void* (*new_function)(void* definition, void* self, void* module) = nullptr;
    void* (*call_method)(void* object, const char* name, const char* format, ...) = nullptr;
    void* (*build_value)(const char* format, ...) = nullptr;
    void (*dec_ref)(void* object) = nullptr;
    void (*clear_error)() = nullptr;
  } py_;

  SpinLock& lock_;
  std::string module_name_;
  std::string version_;
  std::optional<PythonLayout> layout_;
  const void* code_type_ = nullptr;
  Address loop_ = 0;
  size_t loop_size_ = 0;
  bool has_asked_for_at_exit_ = false;
  int process_ = getpid();
  int exiting_thread_ = 0;  ///< The one that ran Python's `atexit` handlers.
};

}  // namespace spillway
