// Where CPython keeps what a stack needs, as offsets into its structs.
#pragma once

#include <cstddef>
#include <optional>

namespace spillway {

struct PythonLayout {
  /// For CPython 3.`minor`, whose `_PyRuntime` is at `runtime`. Empty for an unknown version, and
  /// for a free-threaded build.
  static std::optional<PythonLayout> of(unsigned minor, const void* runtime);

  unsigned minor = 0;

  // In PyThreadState. Under 3.11 and 3.12 it leads to a _PyCFrame, which has the frame.
  size_t current_frame = 0;
  std::optional<size_t> frame_in_cframe;

  // In a frame.
  size_t previous = 0;
  size_t code = 0;
  size_t instruction = 0;  ///< A pointer into the code. Under 3.10, the instruction's index.
  size_t owner = 0;        ///< Under 3.11, `is_entry`.

  // In PyCodeObject.
  size_t file = 0;
  size_t name = 0;
  size_t line_table = 0;
  size_t first_line = 0;
  size_t instructions = 0;

  // Where a string's characters start.
  size_t ascii_characters = 0;
  size_t other_characters = 0;
};

}  // namespace spillway
