#include "report/stacks/python_layout.h"

#include <array>
#include <cstdint>
#include <cstring>

namespace spillway {
namespace {

/// The layouts of 3.10 to 3.12, in the order of `PythonLayout`'s members. These versions don't
/// publish their offsets, but their structs are the same in every patch release.
constexpr std::array<PythonLayout, 3> fixed_layouts{{
    {10, 24, std::nullopt, 24, 32, 96, 0, 104, 112, 120, 40, 0, 48, 72},
    {11, 56, 8, 48, 32, 56, 68, 112, 128, 136, 72, 184, 48, 72},
    {12, 56, 0, 8, 0, 56, 70, 112, 128, 136, 68, 192, 40, 56},
}};

/// From 3.13 on, `_PyRuntime` starts with `_Py_DebugOffsets`, a table in which CPython publishes
/// its offsets for debuggers. Each member here is the index of a 64-bit word in that table.
struct DebugOffsets {
  size_t current_frame;
  size_t frame_group;   ///< `interpreter_frame.previous`
  size_t code_group;    ///< `code_object.filename`
  size_t type;          ///< `pyobject.ob_type`
  size_t bytes_group;   ///< `bytes_object.ob_size`
  size_t string_group;  ///< `unicode_object.state`
};
constexpr std::array<DebugOffsets, 2> debug_offsets{{
    {23, 29, 35, 45, 65, 68},
    {26, 32, 40, 51, 75, 78},
}};

}  // namespace

std::optional<PythonLayout> PythonLayout::of(unsigned minor, const void* runtime) {
  if (minor < 10 || minor > 14 || runtime == nullptr) return std::nullopt;
  if (minor < 13) return fixed_layouts[minor - 10];

  const auto* word = static_cast<const std::uint64_t*>(runtime);
  if (std::memcmp(runtime, "xdebugpy", 8) != 0) return std::nullopt;
  const DebugOffsets& at = debug_offsets[minor - 13];
  PythonLayout layout{.minor = minor,
                      .current_frame = word[at.current_frame],
                      .previous = word[at.frame_group],
                      .code = word[at.frame_group + 1],
                      .instruction = word[at.frame_group + 2],
                      .owner = word[at.frame_group + 4],
                      .file = word[at.code_group],
                      .name = word[at.code_group + 2],
                      .line_table = word[at.code_group + 3],
                      .first_line = word[at.code_group + 4],
                      .instructions = word[at.code_group + 8],
                      .ascii_characters = word[at.string_group + 2],
                      .other_characters = word[at.string_group + 2] + 16,
                      .type = word[at.type],
                      .length = word[at.bytes_group],
                      .bytes_data = word[at.bytes_group + 1],
                      .string_state = word[at.string_group]};

  const bool is_free_threaded = word[2] != 0;
  if (is_free_threaded && minor >= 14) {
    // The table doesn't describe bit fields. In this build the field before `kind` takes a whole
    // byte, so that CPython can change it atomically.
    layout.string_kind_bit = 8;
    layout.thread_local_bytecode = {.copies = word[at.code_group + 9],
                                    .index = word[at.frame_group + 6]};
  }
  return layout;
}

}  // namespace spillway
