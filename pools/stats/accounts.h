// The accounts of one device. An account holds the figures of one host thread or one CUDA stream
// that requests are charged to. Reports list accounts under "streams".
#pragma once

#include <atomic>
#include <map>
#include <tuple>

#include "pools/stats/usage.h"

namespace spillway {

/// Returns an id that is unique among both threads and CUDA streams. It is never 0, which is the id
/// of the account that sums others.
inline std::uint64_t new_account_id() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

class Accounts {
 public:
  /// When more accounts than this have ended and hold no memory, they are merged into account 0.
  static constexpr size_t most_ended = 64;
  static constexpr size_t most_listed = 1024;  ///< The most that `describe` returns.

  /// Returns the account with this id, creating it if need be. The reference stays valid until the
  /// account has been closed and holds no memory.
  Account& open(std::uint64_t id, int thread_id, const std::string& name,
                Address stream_handle = 0) {
    Account& account = accounts_[id];
    account.id = id;
    account.thread_id = thread_id;
    account.name = name;
    account.stream_handle = stream_handle;
    account.ended = id == 0;
    return account;
  }

  void close(std::uint64_t id, const std::string& name) {
    const auto found = accounts_.find(id);
    if (found == accounts_.end()) return;
    found->second.ended = true;
    found->second.name = name;
    // `fold_ended` visits every account. To keep closing cheap when there are many, it runs only
    // once the accounts closed since its last run make up a quarter of them.
    if (++closed_since_fold_ * 4 >= accounts_.size() || accounts_.size() <= 2 * most_ended)
      fold_ended();
  }

  /// Returns copies of the accounts, sorted by id. If there are more than `most_listed`, it keeps
  /// the account with the id `wanted` and those that hold the most memory, and sums the rest into
  /// one entry.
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
