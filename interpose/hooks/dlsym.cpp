// Our `dlsym`. glibc reads the return address to resolve RTLD_NEXT and RTLD_DEFAULT, so a look-up
// that isn't ours must reach it by a jump. Only assembly guarantees one at every optimisation
// level.
#include <dlfcn.h>

#include "interpose/driver/driver.h"
#include "interpose/driver/next_dlsym.h"
#include "interpose/hooks/table.h"

namespace spillway {
namespace {

void* look_up_hooked_name(void* handle, const char* name) {
  driver();  // First, so that `dlerror` tells of the program's look-up and not of ours.
  void* found = next_dlsym()(handle, name);
  if (found == nullptr) return nullptr;
  // Our own export must not make a program believe in a driver, or a call, that isn't there.
  if (is_hook_without_call(found)) return next_dlsym()(RTLD_NEXT, name);
  return hook_instead_of(found);
}

}  // namespace

/// Picks the function that `dlsym` jumps to. RTLD_NEXT finds our exports where they do come next.
extern "C" [[gnu::used, gnu::visibility("hidden")]] DlsymFunction choose_dlsym(
    void* handle, const char* name) noexcept {
  return handle != RTLD_NEXT && is_hooked_name(name) ? look_up_hooked_name : next_dlsym();
}

}  // namespace spillway

#if !defined(__x86_64__)
#error "Spillway's dlsym is written for x86-64"
#endif

asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
  .p2align 4
dlsym:
  .cfi_startproc
  endbr64
  push %rdi
  .cfi_adjust_cfa_offset 8
  push %rsi
  .cfi_adjust_cfa_offset 8
  sub $8, %rsp
  .cfi_adjust_cfa_offset 8
  call choose_dlsym
  add $8, %rsp
  .cfi_adjust_cfa_offset -8
  pop %rsi
  .cfi_adjust_cfa_offset -8
  pop %rdi
  .cfi_adjust_cfa_offset -8
  jmp *%rax
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");
