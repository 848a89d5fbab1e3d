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
  void* found = next_dlsym(handle)(handle, name);
  if (found == nullptr) return nullptr;
  // Our own export must not make a program believe in a driver, or a call, that isn't there.
  if (!is_hook_without_call(found)) return hook_instead_of(found);
  // Here it must not be a jump, as the search has to start after this library.
  void* volatile later = next_dlsym(RTLD_NEXT)(RTLD_NEXT, name);
  return later;
}

void* answer_with_hook(void* /*handle*/, const char* name) {
  dlerror();
  return hook_named(name);
}

/// RTLD_NEXT would take a library that links the driver straight to the driver's call, and it
/// might then free a whole page. A library that defines the name itself is a link in a chain of
/// interposers, and is left to find the next.
bool would_pass_us_by(const void* caller, const char* name) {
  Dl_info module{};
  if (dladdr(caller, &module) == 0) return false;
  void* handle = dlopen(module.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  void* found = next_dlsym(handle)(handle, name);
  dlclose(handle);
  return hook_instead_of(found) != found;
}

}  // namespace

/// Picks the function that `dlsym` jumps to.
extern "C" [[gnu::used, gnu::visibility("hidden")]] SPILLWAY_RUNS_EARLY DlsymFunction
choose_dlsym(void* handle, const char* name, const void* caller) noexcept {
  if (const DlsymFunction own = dlsym_for_own_look_up(name)) return own;
  const bool may_be_hooked = name != nullptr && name[0] == 'c' && name[1] == 'u';
  if (!may_be_hooked || hook_named(name) == nullptr) return next_dlsym(handle);
  if (handle != RTLD_NEXT) return look_up_hooked_name;
  return would_pass_us_by(caller, name) ? answer_with_hook : next_dlsym(handle);
}

}  // namespace spillway

// It has both of glibc's versions, since other interposers look for the next `dlsym` by version.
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
  mov (%rsp), %rdx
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
)"
#else
    R"(
  mov x2, x30
  stp x29, x30, [sp, -32]!
  .cfi_def_cfa_offset 32
  .cfi_offset x29, -32
  .cfi_offset x30, -24
  mov x29, sp
  stp x0, x1, [sp, 16]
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
