// The byte offsets, in CPython's internal structs, of the fields that are needed to read a Python
// stack. They differ between minor versions, and between the usual build of a version and its
// free-threaded build, which has no GIL.
#pragma once

#include <cstddef>
#include <optional>

namespace spillway {

struct PythonLayout {
  /// Returns the layout of CPython 3.`minor`, whose `_PyRuntime` is at `runtime`. Returns nothing
  /// for an unsupported version.
  static std::optional<PythonLayout> of(unsigned minor, const void* runtime);

  unsigned minor = 0;

  // The offset in PyThreadState of the pointer to the innermost frame. Under 3.11 and 3.12 that
  // pointer leads to a _PyCFrame instead, which has the frame's pointer at `frame_in_cframe`.
  size_t current_frame = 0;
  std::optional<size_t> frame_in_cframe;

  // Offsets in a frame: PyFrameObject under 3.10, and _PyInterpreterFrame from 3.11 on.
  size_t previous = 0;
  size_t code = 0;
  size_t instruction = 0;  ///< The field points into the bytecode. Under 3.10 it is an index.
  size_t owner = 0;        ///< Under 3.11, the offset of `is_entry` instead.

  // Offsets in PyCodeObject.
  size_t file = 0;
  size_t name = 0;
  size_t line_table = 0;
  size_t first_line = 0;
  size_t instructions = 0;

  // Where the characters start in a compact `str`, for ASCII and for other text.
  size_t ascii_characters = 0;
  size_t other_characters = 0;

  // Offsets that depend on the size of the header with which every object starts. The defaults are
  // those of builds with the GIL. A free-threaded build has a larger header.
  size_t type = 8;
  size_t length = 16;  ///< Of a `str`, a `bytes`, or a code object's bytecode in 2-byte units.
  size_t bytes_data = 32;
  size_t string_state = 32;

  /// The position of the bit field `kind` in a string's state. The flags `compact` and `ascii`
  /// follow that field.
  unsigned string_kind_bit = 2;

  /// Under free-threaded 3.14, each thread runs its own copy of a code object's bytecode, so that
  /// it can specialize the instructions without a lock. CPython calls this "tlbc".
  struct ThreadLocalBytecode {
    size_t copies = 0;  ///< The offset in PyCodeObject of the pointer to the array of copies.
    size_t index = 0;   ///< The offset in a frame of the index of the copy that the frame runs.
  };
  std::optional<ThreadLocalBytecode> thread_local_bytecode = std::nullopt;
};

}  // namespace spillway
