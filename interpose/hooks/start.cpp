// `cuInit`, from which on the process writes reports.
#include "interpose/hooks/hook.h"
#include "interpose/library.h"

using namespace spillway;

namespace {

CUresult initialise(const auto& real, unsigned flags) {
  Library* library = Library::start();
  const CUresult result = real(flags);
  if (library != nullptr && result == CUDA_SUCCESS) library->begin_reporting();
  return result;
}

}  // namespace

SPILLWAY_HOOK_IN_EVERY_DRIVER(cuInit, initialise);
