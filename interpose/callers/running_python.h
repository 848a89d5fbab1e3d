// Reads and writes a few things in the Python that is running this thread: a module's version,
// `os.environ`, and whether the program has ended.
//
// Nothing here runs Python code or releases the GIL, so it is safe while the loader's lock is held.
// The first two calls do nothing unless this thread has the GIL.
#pragma once

#include <string>

namespace spillway::running_python {

/// The `__version__` of a module that has been imported. Empty if there is none.
std::string version_of(const char* module);

/// Sets a variable in `os.environ`, or removes it if `value` is null, and says whether it did.
/// Python copies the environment when it starts, so `setenv` would come too late. The process's own
/// environment stays as it is.
bool set_variable(const char* name, const char* value);

/// `Py_IsInitialized`, or null if no Python is running. Any thread may call it, and it gives 0 from
/// when Python starts to free the program's variables at its end.
using IsInitialized = int (*)();
IsInitialized find_is_initialized();

}  // namespace spillway::running_python
