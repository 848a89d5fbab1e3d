// The exported symbols. Each is a few idle instructions and a jump to its hook.
//
// UCX moves the first instructions of `cuMemAlloc` and its kin to make room for a jump of its own,
// and knows only a handful. No compiler promises those, so they are written out: 15 bytes for its
// jump of up to 12 on x86-64, and 6 instructions for its 5 on aarch64.
#include "interpose/driver/calls.h"

#if defined(__x86_64__)
#define SPILLWAY_ENTRY_CODE(hook) ".rept 3; movl $0, %eax; .endr; jmp *" hook "(%rip)"
#elif defined(__aarch64__)
#define SPILLWAY_ENTRY_CODE(hook) \
  ".rept 6; mov x16, x16; .endr; adrp x16, " hook "; ldr x16, [x16, :lo12:" hook "]; br x16"
#else
#error "Spillway runs on x86-64 and aarch64"
#endif

// clang-format off
#define SPILLWAY_ENTRY(name)                                      \
  asm(".pushsection .text; .p2align 4\n"                          \
      ".globl " #name "; .type " #name ", %function\n"            \
      #name ": .cfi_startproc\n"                                  \
      SPILLWAY_ENTRY_CODE("spillway_hook_" #name) "\n"            \
      ".cfi_endproc; .size " #name ", . - " #name "; .popsection");
// clang-format on

SPILLWAY_HOOKED_CALLS(SPILLWAY_ENTRY)
