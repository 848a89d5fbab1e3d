// Keeps `fork` from happening while another thread holds a lock that the child may need.
//
// The child has only the thread that forked, so a lock that another thread held is never released
// there. glibc resets most of its own locks in the child, but not the lock on its list of modules,
// which `dlopen` needs.
#pragma once

namespace spillway {

/// Hold a guard around code that takes such a lock. A fork waits until no guard exists, and a new
/// guard waits until no fork is running. Guards nest. Each wait gives up after a second, because a
/// lock of the program's may be making the other thread wait for this one.
class ForkGuard {
 public:
  ForkGuard() noexcept;
  ForkGuard(ForkGuard&&) = delete;
  ~ForkGuard();
};

}  // namespace spillway
