// A new thread opens a window before any CUDA call has been made in it, and prints its stream's
// report. It needs nothing of Spillway's to link or run.
#include <cstdio>
#include <string>
#include <thread>

#include "interpose/api/spillway.h"
#include "tests/clients/thin_runtime.h"

namespace {

void allocate(size_t bytes) {
  const ThinRuntime cuda;
  CUdeviceptr block = 0;
  cuda.check(cuda.malloc(&block, bytes));
}

}  // namespace

int main() {
  std::thread([] {
    spillway_push_mode(SPILLWAY_MODE_PERSISTENT);
    allocate(1024);
    std::thread(allocate, 2000).join();
    spillway_pop_mode();
    allocate(3000);
    std::string report(spillway_report(SPILLWAY_SCOPE_THREAD, nullptr, 0) + 100, '\0');
    spillway_report(SPILLWAY_SCOPE_THREAD, report.data(), report.size());
    std::fputs(report.c_str(), stdout);
  }).join();
  allocate(4000);
}
