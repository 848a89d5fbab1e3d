// The entry points that a driver's functions are redirected to: one for each hooked call and each
// slot of `driver_libraries`, in the table's order. Each is a few idle instructions and a jump.
//
// UCX moves the first instructions of `cuMemAlloc` and its kin to make room for a jump of its own,
// and knows only a handful. No compiler promises those, so they are written out: 15 bytes for its
// jump of up to 12 on x86-64, and 6 instructions for its 5 on aarch64.
//
// Each has the driver's name, so that a debugger or `dladdr` gives that. The symbol's version is a
// hidden one, to which the loader binds nothing, so it shadows no other definition.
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
