// Spillway's `dlsym`, which interposes glibc's. It never changes a result. Before it passes a
// look-up on, it redirects any newly loaded driver library (redirect.h), and records which module
// is looking up CUDA functions (ipc/exporters.h).
//
// glibc resolves RTLD_NEXT and RTLD_DEFAULT relative to the caller's return address, so the real
// `dlsym` must be reached by a tail call. Only assembly guarantees a tail call at every
// optimisation level.
#include "interpose/driver/next_dlsym.h"
#include "interpose/ipc/exporters.h"
#include "interpose/loader/redirect.h"

namespace spillway {
namespace {

/// Whether every `dlsym` call must check for a new driver library, and not just look-ups of names
/// that start with "cu" or "nvml". Each check takes the dynamic loader's lock, so this is set only
/// in a process where Spillway isn't notified of each library's start.
bool must_always_search = false;
[[gnu::constructor]] void decide_when_to_search() {
  must_always_search = !sees_every_library_start();
}

}  // namespace

/// Called by the assembly below. Returns the real `dlsym` that it should jump to. `caller` is the
/// return address in the code that called `dlsym`.
extern "C" [[gnu::used, gnu::visibility("hidden")]] SPILLWAY_RUNS_EARLY DlsymFunction
choose_dlsym(void* handle, const char* name, Address caller) noexcept {
  if (const DlsymFunction own = dlsym_if_reentered(name)) return own;
  const bool may_be_cuda = name != nullptr && name[0] == 'c' && name[1] == 'u';
  if (may_be_cuda) Exporters::note_look_up(name, caller);
  const bool may_be_nvml =
      name != nullptr && name[0] == 'n' && name[1] == 'v' && name[2] == 'm' && name[3] == 'l';
  if (must_always_search || may_be_cuda || may_be_nvml) redirect_drivers();
  return next_dlsym(handle);
}

}  // namespace spillway

// The stub saves its two arguments, calls `choose_dlsym`, restores the arguments and jumps to the
// result. It is exported under both of glibc's symbol versions of `dlsym`, because other
// interposers find the next `dlsym` with `dlvsym` and a specific version.
asm(R"(
  .pushsection .text
  .globl spillway_dlsym, spillway_dlsym_first
  .type spillway_dlsym, %function
  .type spillway_dlsym_first, %function
  .p2align 4
spillway_dlsym:
spillway_dlsym_first:
  .cfi_startproc
)"
#if defined(__x86_64__)
    R"(
  endbr64
  push %rdi
  .cfi_adjust_cfa_offset 8
  push %rsi
  .cfi_adjust_cfa_offset 8
  sub $8, %rsp
  .cfi_adjust_cfa_offset 8
  mov 24(%rsp), %rdx
  call choose_dlsym
  add $8, %rsp
  .cfi_adjust_cfa_offset -8
  pop %rsi
  .cfi_adjust_cfa_offset -8
  pop %rdi
  .cfi_adjust_cfa_offset -8
  jmp *%rax
)"
#else
    R"(
  stp x29, x30, [sp, -32]!
  .cfi_def_cfa_offset 32
  .cfi_offset x29, -32
  .cfi_offset x30, -24
  mov x29, sp
  stp x0, x1, [sp, 16]
  mov x2, x30
  bl choose_dlsym
  mov x16, x0
  ldp x0, x1, [sp, 16]
  ldp x29, x30, [sp], 32
  .cfi_restore x29
  .cfi_restore x30
  .cfi_def_cfa_offset 0
  br x16
)"
#endif
    R"(
  .cfi_endproc
  .size spillway_dlsym, . - spillway_dlsym
  .size spillway_dlsym_first, . - spillway_dlsym_first
  .symver spillway_dlsym, dlsym@@GLIBC_2.34
  .symver spillway_dlsym_first, dlsym@)" SPILLWAY_FIRST_GLIBC R"(
  .popsection
)");
