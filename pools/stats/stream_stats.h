// The figures of each thread and CUDA stream on one device.
#pragma once

#include <map>

#include "pools/stats/usage.h"

namespace spillway {

class StreamStats {
 public:
  static constexpr size_t most_ended = 64;  ///< More of those that hold nothing are summed.
  static constexpr size_t most_listed = 1024;

  /// Finds or starts a stream's entry. The reference is good until `close`.
  StreamUsage& open(std::uint64_t id, int thread_id, const std::string& name);
  void close(std::uint64_t id, const std::string& name);

  /// By id. If there are too many, all but `wanted` and those that hold the most are summed.
  std::vector<StreamUsage> describe(std::uint64_t wanted) const;

 private:
  void fold_ended();

  std::map<std::uint64_t, StreamUsage> streams_;
  size_t closed_since_fold_ = 0;
};

}  // namespace spillway
