// Minimal access to the Python interpreter, if the program has one: reading a module's version,
// changing `os.environ`, and telling whether the interpreter is shutting down.
//
// Nothing here runs Python code or releases the GIL, so these functions are safe while the dynamic
// loader's lock is held. `version_of` and `set_variable` do nothing unless the calling thread holds
// the GIL.
#pragma once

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

}  // namespace spillway::running_python
