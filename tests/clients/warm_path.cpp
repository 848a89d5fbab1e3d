// Warms the pools, then repeats the same requests where a heap allocation or a system call is
// fatal.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstddef>

#include "tests/clients/thin_runtime.h"

namespace {

/// Like the filter of system calls, it binds one thread. Spillway's threads may use both.
thread_local bool heap_is_forbidden = false;

void forbid_system_calls() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP)}};
  const sock_fprog program{rules.size(), rules.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    _exit(77);
  }
}

void churn(const ThinRuntime& cuda) {
  std::array<CUdeviceptr, 300> blocks{};
  constexpr std::array<size_t, 6> sizes{1, 700, 300'000, 1'500'000, 5'000'000, 100'000'000};
  for (size_t at = 0; at < blocks.size(); ++at) {
    cuda.check(cuda.malloc(&blocks[at], sizes[at < 12 ? at % 6 : at % 4] + at));
  }
  for (size_t at = 0; at < blocks.size(); ++at)
    cuda.check(cuda.free(blocks[at * 7 % blocks.size()]));
}

}  // namespace

extern "C" void* __libc_malloc(size_t size);  // NOLINT(clang-diagnostic-reserved-*)

extern "C" __attribute__((visibility("default"))) void* malloc(size_t size) {
  if (heap_is_forbidden) syscall(SYS_exit_group, 3);
  return __libc_malloc(size);
}

int main() {
  const ThinRuntime cuda;
  for (int round = 0; round < 3; ++round) churn(cuda);
  forbid_system_calls();
  heap_is_forbidden = true;
  for (int round = 0; round < 20; ++round) churn(cuda);
  syscall(SYS_exit_group, 0);  // `_exit` would write a report.
}
