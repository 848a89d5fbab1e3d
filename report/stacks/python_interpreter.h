// Finds the CPython interpreter in this process, if there is one, and reads the calling thread's
// Python frames directly from the interpreter's memory.
//
// The frames are read without the GIL. Taking it could deadlock: PyTorch allocates while it holds a
// lock of its own, and the thread that has the GIL may be waiting for that lock. Reading is safe
// because a thread's own frames can't change while the thread is in a C call, and the names in a
// code object never change.
//
// The same holds for a free-threaded build, which has no GIL. There, reading must not lock a Python
// object either: the garbage collector and `os.fork` pause all threads, and would wait
// forever for a thread that is itself waiting for Spillway's lock.
#pragma once

#include <unistd.h>

#include <atomic>
#include <optional>

#include "pools/base/spin_lock.h"
#include "report/stacks/modules.h"
#include "report/stacks/python_layout.h"

namespace spillway {

/// A view of the characters of a Python `str`, in the interpreter's memory.
struct PythonText {
  std::string_view bytes;
  unsigned width = 1;  ///< Bytes for each character: 1, 2 or 4.

  std::string utf8() const;
};

/// One running Python frame. It points into the interpreter's memory, so it is valid only until the
/// thread returns to Python.
struct PythonCall {
  const void* code = nullptr;  ///< The frame's `PyCodeObject`.

  /// The byte offset of the current instruction in the bytecode. It is negative if the frame hasn't
  /// started or if the offset is unknown.
  int instruction = 0;

  /// Whether C code called this frame. It is then the outermost of the frames that one call of the
  /// evaluation loop, `_PyEval_EvalFrameDefault`, runs.
  bool is_entry = true;
};

/// Views of the fields of a `PyCodeObject` that identify it.
struct PythonCode {
  PythonText file;
  PythonText name;
  std::string_view line_table;
  int first_line = 0;
};

class PythonInterpreter {
 public:
  /// Returns the interpreter, which is never freed, or null if no module is CPython. The caller
  /// must hold `lock` whenever it uses the result.
  static PythonInterpreter* find(const Modules& modules, SpinLock& lock);

  /// Returns a version such as "3.12.1".
  const std::string& version() const noexcept { return version_; }
  bool is_supported() const noexcept { return layout_.has_value(); }
  bool is_loaded(const Modules& modules) const noexcept;

  /// Fills `calls` with the calling thread's frames, innermost first, and returns the part that was
  /// filled. The result is empty if the thread runs no Python, if the version is unsupported, or if
  /// the frames can't be read safely because Python is starting or ending.
  std::span<PythonCall> walk(std::span<PythonCall> calls);

  PythonCode code_of(const PythonCall& call) const noexcept;

  /// Returns the line that `call` is running, or -1 if its instruction has no line. If the
  /// instruction's offset is negative, the result is the function's first line.
  int line_of(const PythonCall& call) const;

  /// Returns whether a code address is in `_PyEval_EvalFrameDefault`, which runs Python's frames.
  bool is_evaluating(Address address) const noexcept {
    return address - eval_loop_ < eval_loop_size_;
  }

 private:
  PythonInterpreter(const Module& module, SpinLock& lock);

  bool may_read_frames();
  int instruction_of(const char* frame, const char* code) const noexcept;
  PythonText text_of(const char* string) const noexcept;
  static int register_at_exit(void* self);
  static void* at_exit(void* self, void* arguments);

  /// The functions of CPython's C API that are used. They are looked up at run time, because
  /// Spillway doesn't link against libpython.
  struct Functions {
    const char* (*get_version)() = nullptr;
    int (*is_initialized)() = nullptr;
    int (*is_finalizing)() = nullptr;
    const char* (*this_thread_state)() = nullptr;
    int (*find_line)(int instruction, void* cursor) = nullptr;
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
  Address eval_loop_ = 0;  ///< The start of `_PyEval_EvalFrameDefault`.
  size_t eval_loop_size_ = 0;
  bool has_asked_for_at_exit_ = false;
  int process_ = getpid();
  int exiting_thread_ = 0;  ///< The thread that ran Python's `atexit` handlers, or 0 until then.
};

}  // namespace spillway
