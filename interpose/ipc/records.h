// IPC handles for slices. A slice is a block that shares its segment with other blocks, and the
// driver can export only the whole segment.
//
// An importer needs the segment's handle plus the slice's offset and size, but the driver uses all
// 64 bytes of a `CUipcMemHandle`. So the exporter stores those three in a "record" in shared
// memory, and gives the program a "token": a `CUipcMemHandle` in Spillway's own format that says
// where the record is. Only a process that runs Spillway can open a token.
//
// The records are in System V shared memory that only the same user can read. It is marked for
// removal as soon as it is created, so the kernel frees it however the process ends.
#pragma once

#include <optional>
#include <vector>

#include "interpose/driver/cuda_abi.h"
#include "pools/base/sizes.h"

namespace spillway {

struct SliceRecord {
  CUipcMemHandle segment;
  size_t offset;
  size_t size;
};

/// The records that this process has published. The class isn't thread-safe.
class SliceRecords {
 public:
  /// Stores `record` in shared memory, and returns its token. Throws `std::system_error` if shared
  /// memory can't be created.
  CUipcMemHandle publish(const SliceRecord& record);

  /// Invalidates a token that `publish` returned, and frees its slot for reuse.
  void withdraw(const CUipcMemHandle& token) noexcept;

 private:
  /// One System V shared memory object, which holds a fixed number of slots for records.
  struct SharedMemory {
    int id;
    void* slots;
  };

  void add_shared_memory();

  std::vector<SharedMemory> shared_memory_;

  /// The free slots, numbered consecutively through all the shared memory objects.
  std::vector<size_t> vacant_;
  std::uint64_t last_key_ = 0;
};

/// Returns whether `handle` is one of Spillway's tokens, and not a handle of the driver's.
bool is_token(const CUipcMemHandle& handle) noexcept;

/// Returns the record that a token names. Returns nothing if the record has been withdrawn, or if
/// the exporter has ended, belongs to another user or is in another IPC namespace.
std::optional<SliceRecord> read_record(const CUipcMemHandle& token) noexcept;

}  // namespace spillway
