// Spillway is no cancellation point. A thread that was cancelled inside it would leave its records
// half changed, or abort the process.
//
// The linker sends the library's own calls of these functions here: the Makefile passes `--wrap`
// for each name below. Calls by the program are unaffected.
#include <cstdint>

#include "pools/base/no_cancellation.h"

/// Each function takes at most six integers or pointers, which both processors pass in registers.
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
WRAP(sigtimedwait)
WRAP(write)

// What _FORTIFY_SOURCE turns some of them into.
WRAP(__open_2)
WRAP(__poll_chk)
WRAP(__pread_chk)
WRAP(__read_chk)
WRAP(__recv_chk)
// NOLINTEND(clang-diagnostic-reserved-*,bugprone-reserved-identifier)
