// Finds NCCL's code inside a loaded module. NCCL may be linked statically into another library, so
// it has to be recognised by its symbols and not by a file name.
#pragma once

#include <vector>

#include "report/stacks/modules.h"

namespace spillway {

/// Returns the address ranges of `module` that hold NCCL's code, or none if it doesn't export
/// NCCL's API. NCCL's requests must not spill, but those from the rest of the module, such as
/// XGBoost or PyTorch, must still be able to.
///
/// Linkers keep the object files of one archive together. So each range runs from one of NCCL's
/// exported functions to another, with no other library's exported function in between, and thereby
/// covers NCCL's hidden functions there too.
std::vector<CodeRange> code_of_nccl(const Module& module);

}  // namespace spillway
