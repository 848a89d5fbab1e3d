// The figures of each thread and CUDA stream on one device.
#pragma once

#include <atomic>
#include <map>
#include <tuple>

#include "pools/stats/usage.h"

namespace spillway {

/// Threads and CUDA streams share one series.
inline std::uint64_t new_account_id() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

class Accounts {
 public:
  static constexpr size_t most_ended = 64;  ///< More of those that hold nothing are summed.
  static constexpr size_t most_listed = 1024;

  /// Finds or starts a stream's entry. The reference is good until `close`.
  Account& open(std::uint64_t id, int thread_id, const std::string& name) {
    Account& account = accounts_[id];
    account.id = id;
    account.thread_id = thread_id;
    account.name = name;
    account.ended = id == 0;
    return account;
  }

  void close(std::uint64_t id, const std::string& name) {
    const auto found = accounts_.find(id);
    if (found == accounts_.end()) return;
    found->second.ended = true;
    found->second.name = name;
    // Folding visits every stream, so among many it waits until a quarter as many have ended.
    if (++closed_since_fold_ * 4 >= accounts_.size() || accounts_.size() <= 2 * most_ended)
      fold_ended();
  }

  /// By id. If there are too many, all but `wanted` and those that hold the most are summed.
  std::vector<Account> describe(std::uint64_t wanted) const {
    std::vector<const Account*> chosen;
    chosen.reserve(accounts_.size());
    for (const auto& [id, account] : accounts_) chosen.push_back(&account);
    std::vector<Account> listed;
    if (chosen.size() > most_listed) {
      const auto rest = chosen.begin() + most_listed - 1;
      std::ranges::nth_element(chosen, rest, std::greater(), [wanted](const Account* each) {
        return std::tuple(each->id != 0, each->id == wanted, each->bytes_in_use.now,
                          each->bytes_in_use.peak);
      });
      Account& sum = listed.emplace_back(Account{.name = "other streams", .ended = true});
      std::for_each(rest, chosen.end(), [&](const Account* each) { add_to(sum, *each); });
      chosen.erase(rest, chosen.end());
      std::ranges::sort(chosen, {}, &Account::id);
    }
    for (const Account* each : chosen) listed.push_back(*each);
    return listed;
  }

 private:
  static void add_to(Account& sum, const Account& account) {
    sum.requests += account.requests;
    sum.bytes_in_use.add(account.bytes_in_use.now);
    sum.bytes_in_use.peak = std::max(sum.bytes_in_use.peak, account.bytes_in_use.peak);
    for (size_t pool = 0; pool < sum.pools.size(); ++pool) sum.pools[pool] += account.pools[pool];
  }

  void fold_ended() {
    closed_since_fold_ = 0;
    const auto foldable = [](const auto& entry) {
      return entry.first != 0 && entry.second.ended && entry.second.bytes_in_use.now == 0;
    };
    if (static_cast<size_t>(std::ranges::count_if(accounts_, foldable)) <= most_ended) return;
    Account& sum = open(0, 0, "ended threads");
    for (const auto& entry : accounts_) {
      if (foldable(entry)) add_to(sum, entry.second);
    }
    std::erase_if(accounts_, foldable);
  }

  std::map<std::uint64_t, Account> accounts_;
  size_t closed_since_fold_ = 0;
};

}  // namespace spillway
