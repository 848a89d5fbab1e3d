// One entry of a recorded stack: native code, Python code, or what the thread was doing.
#pragma once

#include "report/stacks/modules.h"

namespace spillway {

/// Described when it is first seen, as its code may be unloaded long before a report.
struct Frame {
  enum class Kind : std::uint8_t {
    native,
    python,
    backward,    ///< Ends each stack of a thread that runs PyTorch's backward pass.
    unrecorded,  ///< Stands for the whole stack of what was allocated before stacks started.
    range        ///< An open NVTX range. These come last, the innermost first.
  };

  Kind kind = Kind::native;
  const ModuleFile* module = nullptr;  ///< The binary or Python file. Null for generated code.

  /// The address within the call, as the module's file counts addresses. For Python, the line.
  Address offset = 0;
  std::string symbol;  ///< The name of the function or the range.
};

/// Innermost first. Stacks and their frames never change, and are never freed.
using Stack = std::span<const Frame* const>;

}  // namespace spillway
