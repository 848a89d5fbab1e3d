// cuda.h with every version of every call declared under the name that the driver exports.
// Without this macro it renames calls to versions that older drivers lack.
#pragma once

#define __CUDA_API_VERSION_INTERNAL  // NOLINT(clang-diagnostic-reserved-*)
#include <cuda.h>

static_assert(CUDA_VERSION >= 13000, "Spillway is built with the headers of CUDA 13 or later");
