// Remembers the ranges that the program has filled by copies from the host. Weights arrive that
// way, so such a copy shows exactly how far a buffer reaches.
#pragma once

#include <map>

#include "pools/base/sizes.h"

namespace spillway {

class Uploads {
 public:
  /// Smaller copies aren't recorded. They are frequent, and their buffers count for little.
  static constexpr size_t smallest = 256 * KiB;

  /// Records a copy, in place of any that it overlaps.
  void add(Address start, size_t bytes) {
    forget(start, start + bytes);
    uploads_[start] = {bytes};
  }

  void forget(Address from, Address to) noexcept {
    auto first = around(from);
    if (first == uploads_.end()) first = uploads_.lower_bound(from);
    uploads_.erase(first, uploads_.lower_bound(to));
  }

  /// Records that a kernel has been given `pointer`. If that points into the middle of a copy, the
  /// copy has filled several buffers at once, and says nothing about their ends.
  void note(Address pointer) noexcept {
    const auto found = around(pointer);
    if (found == uploads_.end()) return;
    if (found->first == pointer) {
      found->second.starts_a_buffer = true;
    } else {
      uploads_.erase(found);
    }
  }

  /// Returns the end of the buffer that starts at `pointer`, or 0 if no copy has shown it.
  ///
  /// A loader may send a large buffer in chunks of whole mebibytes, the last of which is shorter.
  /// So a buffer goes on through the copies that follow it in that way, until one of them is known
  /// to start a buffer of its own.
  Address end_of(Address pointer) const noexcept {
    auto each = uploads_.find(pointer);
    if (each == uploads_.end()) return 0;
    const size_t chunk = each->second.bytes;
    Address end = pointer + chunk;
    while (chunk % MiB == 0 && each->second.bytes == chunk) {
      ++each;
      if (each == uploads_.end() || each->first != end || each->second.starts_a_buffer ||
          each->second.bytes > chunk) {
        break;
      }
      end += each->second.bytes;
    }
    return end;
  }

 private:
  struct Upload {
    size_t bytes = 0;
    bool starts_a_buffer = false;
  };
  using ByStart = std::map<Address, Upload>;

  ByStart::iterator around(Address address) noexcept {
    auto found = uploads_.upper_bound(address);
    if (found == uploads_.begin()) return uploads_.end();
    --found;
    return address - found->first < found->second.bytes ? found : uploads_.end();
  }

  ByStart uploads_;
};

}  // namespace spillway
