// Each device has one lock, in its `Arena`. No thread holds two of them, so annotations give them
// all one name, which lets the compiler follow the lock from one class into another.
#pragma once

#include "pools/base/thread_safety.h"

namespace spillway {

struct CAPABILITY AnyArenaLock {};
inline constexpr AnyArenaLock arena_lock;

}  // namespace spillway

#define ARENA_GUARDED GUARDED_BY(arena_lock)
#define ARENA_LOCKED REQUIRES(arena_lock)
#define ARENA_UNLOCKED EXCLUDES(arena_lock)
