#include "interpose/hooks/libc/go_exit.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "report/base/log.h"
#include "report/stacks/elf_image.h"
#include "report/triggers/termination.h"

/// The assembly stub that replaces Go's `runtime.exit`. It reads the exit status from the
/// goroutine's stack. That stack may have only a few hundred bytes left, so the stub switches to a
/// static 64 KiB stack before it calls C++. There is only one such stack, so any other thread that
/// exits meanwhile spins until the process ends.
extern "C" [[gnu::visibility("hidden")]] void spillway_entry_go_exit();

extern "C" [[gnu::used, gnu::visibility("hidden")]] void spillway_entry_end_go(int status) {
  static constexpr spillway::Ending by_go{spillway::Reason::exit, "exit"};
  spillway::report_before(by_go);
  syscall(SYS_exit_group, status);
}

asm(R"(
  .local go_is_exiting, go_exit_stack
  .comm go_is_exiting, 4, 4
  .comm go_exit_stack, 65536, 16
  .pushsection .text
  .globl spillway_entry_go_exit
  .hidden spillway_entry_go_exit
  .p2align 4
spillway_entry_go_exit:
)"
#if defined(__x86_64__)
    R"(
  endbr64
  mov 8(%rsp), %edi
1:
  lock btsl $0, go_is_exiting(%rip)
  jc 1b
  lea go_exit_stack+65536(%rip), %rsp
  call spillway_entry_end_go
)"
#else
    R"(
  hint 34  // bti c
  ldr w0, [sp, 8]
  adrp x1, go_is_exiting
  add x1, x1, :lo12:go_is_exiting
  mov w2, 1
1:
  ldaxr w3, [x1]
  cbnz w3, 1b
  stxr w3, w2, [x1]
  cbnz w3, 1b
  adrp x1, go_exit_stack+65536
  add x1, x1, :lo12:go_exit_stack+65536
  mov sp, x1
  bl spillway_entry_end_go
)"
#endif
    ".popsection");

namespace spillway {
namespace {

/// The 16 bytes of machine code that are compared and patched. Go aligns its functions to at least
/// 16 bytes, so the patch can't reach into the next function.
using Code = std::array<Address, 2>;

// `runtime_exit` is the machine code of Go's `runtime.exit`. That function is written in assembly:
// it loads its argument, makes the `exit_group` system call and returns.
#if defined(__x86_64__)
constexpr std::string_view runtime_exit{"\x8b\x7c\x24\x08\xb8\xe7\0\0\0\x0f\x05\xc3", 12};

/// movabs $target, %rax; jmp *%rax
Code jump_to(Address target) { return {0xB848 | target << 16, target >> 48 | 0xCCCCCCCCE0FF0000}; }
#else
constexpr std::string_view runtime_exit{
    "\xe0\x0b\x80\xb9\xc8\x0b\x80\xd2\x01\0\0\xd4\xc0\x03\x5f\xd6", 16};

/// ldr x16, target; br x16
Code jump_to(Address target) { return {0xD61F020058000050, target}; }
#endif

/// Returns the address of `runtime.exit`, or null. The search is for its machine code, because a
/// stripped program has no symbol for it.
const Code* find_runtime_exit(const dl_phdr_info& program) {
  for (const ElfImage::Segment& segment : std::span(program.dlpi_phdr, program.dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || segment.p_flags != (PF_R | PF_X)) continue;
    const Address start = program.dlpi_addr + segment.p_vaddr;
    for (Address at = round_up(start, sizeof(Code)); at + sizeof(Code) <= start + segment.p_memsz;
         at += sizeof(Code)) {
      const auto* code = reinterpret_cast<const Code*>(at);
      if (std::memcmp(code, runtime_exit.data(), runtime_exit.size()) == 0) return code;
    }
  }
  return nullptr;
}

}  // namespace

void report_at_go_exit() noexcept {
  static constinit std::atomic<bool> is_done{false};
  if (is_done.exchange(true)) return;
  for_each_module([](const dl_phdr_info& program) {
    const ElfImage image(program);
    // Every Go program that uses cgo exports this symbol.
    if (image.definition_of("_cgo_topofstack") == nullptr) return false;
    const Code* code = find_runtime_exit(program);
    const Code jump = jump_to(reinterpret_cast<Address>(&spillway_entry_go_exit));
    if (code == nullptr || !image.overwrite(code->back(), jump.back()) ||
        !image.overwrite(code->front(), jump.front())) {
      log(LogLevel::warn,
          "Spillway can't intercept this Go program's exit, so it will write no final report; set "
          "SPILLWAY_INTERVAL to get reports while the program runs");
      return false;
    }
    auto* bytes = reinterpret_cast<char*>(const_cast<Code*>(code));
    __builtin___clear_cache(bytes, bytes + sizeof(Code));
    return false;  // Stop here: the main program is always the first module.
  });
}

}  // namespace spillway
