// The IPC handles that this process has opened. The driver maps whole segments, and counts how
// often each has been opened, so the slices of one segment share its mapping.
#pragma once

#include <atomic>
#include <map>
#include <optional>

#include "interpose/driver/driver.h"
#include "pools/base/spin_lock.h"

namespace spillway {

struct Import {
  Address base = 0;     ///< What the program was given.
  Address segment = 0;  ///< What the driver gave.
  size_t size = 0;      ///< 0 unless it was opened by a token.
  CUipcMemHandle handle{};
  CUcontext context = nullptr;
  std::uint64_t id = 0;  ///< The same for every opening of one handle.
};

class Imports {
 public:
  /// Once for each opening. Gives it its id.
  void add(Import import);

  /// Takes out one opening of `base`, the context's own if there is one.
  std::optional<Import> take(Address base, CUcontext context);
  void put_back(const Import& import);

  bool has_segment(Address segment);

  /// The slice that `address` lies in.
  std::optional<Import> slice_around(Address address);

  void forget(CUcontext ended);

 private:
  std::atomic<bool> any_slice_{false};
  SpinLock lock_;
  std::multimap<Address, Import> imports_ GUARDED_BY(lock_);
  std::uint64_t last_id_ GUARDED_BY(lock_) = 0;
};

}  // namespace spillway
