// The assembly entry points that the driver's functions are redirected to. There is one for each
// hooked call and each slot of `driver_libraries`, 64 bytes apart in the order of calls.h, so that
// table.cpp can compute their addresses. Each is a few instructions that do nothing, followed by a
// jump to the C++ hook (hooks/hook.h).
//
// The padding is for UCX, which hooks `cuMemAlloc` and related calls by overwriting their first
// instructions with a jump. It has to relocate those instructions, and can decode only a handful of
// kinds. No compiler promises to emit those kinds, so they are written by hand: 15 bytes for UCX's
// jump of up to 12 bytes on x86-64, and 6 instructions for its 5 on aarch64.
//
// Each entry point carries the driver function's name, so that debuggers and `dladdr` show that
// name. The symbol has a hidden (non-default) version, which the dynamic loader binds nothing to,
// so it shadows no other definition.
#include "interpose/driver/driver_libraries.h"
#include "interpose/loader/table.h"

#if defined(__x86_64__)
#define SPILLWAY_ENTRY_CODE(hook) ".rept 3; movl $0, %eax; .endr; jmp *" hook "(%rip)"
#elif defined(__aarch64__)
#define SPILLWAY_ENTRY_CODE(hook) \
  ".rept 6; mov x16, x16; .endr; adrp x16, " hook "; ldr x16, [x16, :lo12:" hook "]; br x16"
#else
#error "Spillway runs on x86-64 and aarch64"
#endif

// clang-format off
#define SPILLWAY_ENTRY(name)                                                  \
  ".irp slot, 0, 1, 2, 3\n"                                                   \
  ".balign 64\n"                                                              \
  ".globl spillway_entry_" #name "_\\slot\n"                                  \
  ".type spillway_entry_" #name "_\\slot, %function\n"                        \
  "spillway_entry_" #name "_\\slot: .cfi_startproc\n"                         \
  SPILLWAY_ENTRY_CODE("spillway_hook_" #name "+8*\\slot") "\n"                \
  ".cfi_endproc\n"                                                            \
  ".size spillway_entry_" #name "_\\slot, . - spillway_entry_" #name "_\\slot\n" \
  ".symver spillway_entry_" #name "_\\slot, " #name "@SPILLWAY_DRIVER_\\slot\n"  \
  ".endr\n"

asm(".pushsection .text; .balign 64\n"
    ".globl spillway_entry_points; .hidden spillway_entry_points; spillway_entry_points:\n"
    SPILLWAY_HOOKED_CALLS(SPILLWAY_ENTRY)
    ".popsection");
// clang-format on

static_assert(spillway::entry_point_size == 64 && spillway::driver_libraries.size() == 4);
