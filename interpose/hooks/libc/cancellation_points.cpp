// Keeps `pthread_cancel` from taking effect inside Spillway. Many libc functions are cancellation
// points, and a thread that was cancelled in one while inside Spillway would leave Spillway's data
// half updated, or abort the process.
//
// Each wrapper below disables cancellation around one such function. The Makefile reads the names
// from this file and passes `--wrap` to the linker for each, which redirects Spillway's own calls
// to the wrappers. The program's calls are unaffected.
#include <cstdint>

#include "pools/base/no_cancellation.h"

/// One signature fits every wrapper: each wrapped function takes at most six integers or pointers,
/// and both x86-64 and aarch64 pass those in registers.
using Word = std::intptr_t;

// NOLINTBEGIN(clang-diagnostic-reserved-*,bugprone-reserved-identifier)
#define WRAP(name)                                                                \
  extern "C" Word __real_##name(Word, Word, Word, Word, Word, Word);              \
  extern "C" Word __wrap_##name(Word a, Word b, Word c, Word d, Word e, Word f) { \
    const spillway::NoCancellation no_cancellation;                               \
    return __real_##name(a, b, c, d, e, f);                                       \
  }

WRAP(accept4)
WRAP(close)
WRAP(fdatasync)
WRAP(nanosleep)
WRAP(open)
WRAP(poll)
WRAP(pread)
WRAP(read)
WRAP(recv)
WRAP(recvmsg)
WRAP(sendto)
WRAP(sigtimedwait)
WRAP(write)

// With _FORTIFY_SOURCE, glibc's headers replace some of the calls above with these.
WRAP(__open_2)
WRAP(__poll_chk)
WRAP(__pread_chk)
WRAP(__read_chk)
WRAP(__recv_chk)
// NOLINTEND(clang-diagnostic-reserved-*,bugprone-reserved-identifier)
