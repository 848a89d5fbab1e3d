// Tokens, which stand in for the IPC handles of slices, and the records that they name.
//
// All 64 bytes of the driver's handle are its own, so there is no room in one for an offset. The
// records lie in System V shared memory that only this user can read. It is marked for removal from
// the start, so the kernel takes it away however the process ends.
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

/// For one thread at a time.
class SliceRecords {
 public:
  /// Returns the record's token. Throws `std::system_error` if no shared memory can be had.
  CUipcMemHandle publish(const SliceRecord& record);
  void withdraw(const CUipcMemHandle& token) noexcept;

 private:
  struct Segment {
    int id;
    void* slots;
  };

  void add_segment();

  std::vector<Segment> segments_;
  std::vector<size_t> vacant_;  ///< Slots, numbered through all the segments.
  std::uint64_t last_key_ = 0;
};

bool is_token(const CUipcMemHandle& handle) noexcept;

/// Empty if the record was withdrawn, or is out of this process's reach.
std::optional<SliceRecord> read_record(const CUipcMemHandle& token) noexcept;

}  // namespace spillway
