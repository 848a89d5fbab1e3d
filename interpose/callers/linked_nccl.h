// Finds NCCL by the symbols that a module defines, as it may be linked into another library.
#pragma once

#include <vector>

#include "report/stacks/modules.h"

namespace spillway {

/// The parts of a loaded module that are NCCL's code. The rest of such a module is someone
/// else's, such as XGBoost's or PyTorch's, whose requests must still be able to spill.
///
/// A linker keeps the objects of one archive together. So a range runs from one of NCCL's exported
/// functions to another, with no one else's between them, and covers NCCL's hidden functions there.
std::vector<CodeRange> code_of_nccl(const Module& module);

}  // namespace spillway
