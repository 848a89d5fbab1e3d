// Minimal access to the Python interpreter, if the program has one: reading a module's version,
// changing `os.environ`, telling whether the interpreter is shutting down, pending calls, and
// running a script.
//
// `version_of` and `set_variable` do nothing unless the calling thread holds the GIL. They run no
// Python code and keep the GIL, so they are safe while the dynamic loader's lock is held.
#pragma once

#include <functional>
#include <string>

namespace spillway::running_python {

/// Returns the `__version__` of a module that is already imported, or an empty string.
std::string version_of(const char* module);

/// Sets a variable in `os.environ`, or removes it if `value` is null. Returns whether that
/// succeeded. Python copies the environment when it starts, so it wouldn't see a later `setenv`.
/// The process's real environment isn't changed.
bool set_variable(const char* name, const char* value);

/// `find_is_initialized` returns a pointer to `Py_IsInitialized`, or null if no Python is running.
/// Any thread may call that pointer. It returns 0 from the moment when the interpreter, shutting
/// down, starts to free the program's variables.
using IsInitialized = int (*)();
IsInitialized find_is_initialized();

/// A pending call is a function that the interpreter runs soon, in its main thread and with the
/// GIL. `prepare_pending_calls` returns whether the process has an interpreter. After that,
/// `add_pending_call` needs neither the GIL nor the dynamic loader, and returns whether it has
/// worked.
bool prepare_pending_calls();
bool add_pending_call(int (*function)(void*), void* argument = nullptr) noexcept;

/// Takes the GIL in a thread that Python doesn't know, as a C library's callback does, and runs
/// `work`. Call `prepare_pending_calls` first. It does nothing once Python is shutting down.
void with_gil(const std::function<void()>& work);

/// These two need the GIL. `call` calls a function of an imported module, with
/// no arguments, and ignores its result and any exception.
void call(const char* module, const char* function);
void without_gil(const std::function<void()>& wait);

/// Runs `source` with the global variables `__file__` and `argument` set to the given strings.
/// Returns the string that it leaves in `answer`, or an empty string on any failure. It needs the
/// GIL.
std::string run_script(const std::string& path, const std::string& source,
                       const std::string& argument);

}  // namespace spillway::running_python
