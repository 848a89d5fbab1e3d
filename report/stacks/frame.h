// One entry of a recorded call stack: a machine-code frame, a Python frame, or a marker that says
// what the thread was doing.
#pragma once

#include "report/stacks/modules.h"

namespace spillway {

/// A frame's file and symbol are looked up when the frame is first seen, because its library may be
/// unloaded long before a report is written.
struct Frame {
  enum class Kind : std::uint8_t {
    compiled,
    python,
    backward,    ///< Ends each stack of a thread that runs PyTorch's backward pass.
    unrecorded,  ///< Replaces the stack of memory that was allocated before recording started.
    range        ///< An open NVTX range. These come last, the innermost first.
  };

  Kind kind = Kind::compiled;
  const ModuleFile* module = nullptr;  ///< The binary or Python file. Null for generated code.

  /// For machine code, an address inside the call instruction, without the module's load bias. For
  /// Python, the line number.
  Address offset = 0;
  std::string symbol;  ///< The name of the function or the range.
};

/// A recorded stack, innermost frame first. Stacks and their frames never change and are never
/// freed, so they can be read without a lock.
using Stack = std::span<const Frame* const>;

}  // namespace spillway
