// Thread-safety annotations for the arena's lock. Each device has one such lock, in its `Arena`. No
// thread holds two of them at once, so the annotations can call them all `arena_lock`, which is
// only a name and locks nothing. That lets Clang's analysis follow the lock from one class into
// another.
#pragma once

#include "pools/base/thread_safety.h"

namespace spillway {

struct CAPABILITY AnyArenaLock {};
inline constexpr AnyArenaLock arena_lock;

}  // namespace spillway

#define ARENA_GUARDED GUARDED_BY(arena_lock)
#define ARENA_LOCKED REQUIRES(arena_lock)
#define ARENA_UNLOCKED EXCLUDES(arena_lock)
