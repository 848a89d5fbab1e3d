// The figures of each thread and CUDA stream on one device.
#pragma once

#include <atomic>
#include <map>
#include <tuple>

#include "pools/stats/usage.h"

namespace spillway {

/// Threads and CUDA streams share one series.
inline std::uint64_t new_stream_id() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

class StreamStats {
 public:
  static constexpr size_t most_ended = 64;  ///< More of those that hold nothing are summed.
  static constexpr size_t most_listed = 1024;

  /// Finds or starts a stream's entry. The reference is good until `close`.
  StreamUsage& open(std::uint64_t id, int thread_id, const std::string& name) {
    StreamUsage& stream = streams_[id];
    stream.id = id;
    stream.thread_id = thread_id;
    stream.name = name;
    stream.ended = id == 0;
    return stream;
  }

  void close(std::uint64_t id, const std::string& name) {
    const auto found = streams_.find(id);
    if (found == streams_.end()) return;
    found->second.ended = true;
    found->second.name = name;
    // Folding visits every stream, so among many it waits until a quarter as many have ended.
    if (++closed_since_fold_ * 4 >= streams_.size() || streams_.size() <= 2 * most_ended)
      fold_ended();
  }

  /// By id. If there are too many, all but `wanted` and those that hold the most are summed.
  std::vector<StreamUsage> describe(std::uint64_t wanted) const {
    std::vector<const StreamUsage*> chosen;
    chosen.reserve(streams_.size());
    for (const auto& [id, stream] : streams_) chosen.push_back(&stream);
    std::vector<StreamUsage> listed;
    if (chosen.size() > most_listed) {
      const auto rest = chosen.begin() + most_listed - 1;
      std::ranges::nth_element(chosen, rest, std::greater(), [wanted](const StreamUsage* each) {
        return std::tuple(each->id != 0, each->id == wanted, each->bytes_in_use.now,
                          each->bytes_in_use.peak);
      });
      StreamUsage& sum = listed.emplace_back(StreamUsage{.name = "other streams", .ended = true});
      std::for_each(rest, chosen.end(), [&](const StreamUsage* each) { add_to(sum, *each); });
      chosen.erase(rest, chosen.end());
      std::ranges::sort(chosen, {}, &StreamUsage::id);
    }
    for (const StreamUsage* each : chosen) listed.push_back(*each);
    return listed;
  }

 private:
  static void add_to(StreamUsage& sum, const StreamUsage& stream) {
    sum.requests += stream.requests;
    sum.bytes_in_use.add(stream.bytes_in_use.now);
    sum.bytes_in_use.peak = std::max(sum.bytes_in_use.peak, stream.bytes_in_use.peak);
    for (size_t pool = 0; pool < sum.pools.size(); ++pool) sum.pools[pool] += stream.pools[pool];
  }

  void fold_ended() {
    closed_since_fold_ = 0;
    const auto foldable = [](const auto& entry) {
      return entry.first != 0 && entry.second.ended && entry.second.bytes_in_use.now == 0;
    };
    if (static_cast<size_t>(std::ranges::count_if(streams_, foldable)) <= most_ended) return;
    StreamUsage& sum = open(0, 0, "ended threads");
    for (const auto& entry : streams_) {
      if (foldable(entry)) add_to(sum, entry.second);
    }
    std::erase_if(streams_, foldable);
  }

  std::map<std::uint64_t, StreamUsage> streams_;
  size_t closed_since_fold_ = 0;
};

}  // namespace spillway
