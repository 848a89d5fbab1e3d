#include "interpose/spill/host_claims.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <set>
#include <thread>

#include "pools/base/thread_safety.h"
#include "report/base/fork_guard.h"

namespace spillway {
namespace {

/// Each process locks within its own range of file offsets, picked at random. One locked byte
/// stands for one MiB. The ranges start far beyond any offset that other software would lock.
constexpr off_t first_offset = off_t{1} << 61;
constexpr off_t range_length = off_t{1} << 30;
constexpr off_t range_count = off_t{1} << 31;

constinit Mutex all_claims_mutex;
constinit std::set<HostClaims*>* all_claims = nullptr;

/// Processes in different containers may have the same pid, so the clock is mixed in.
off_t pick_own_range() {
  const off_t now = std::chrono::steady_clock::now().time_since_epoch().count();
  return first_offset + ((now ^ off_t{getpid()} << 9) % range_count) * range_length;
}

struct flock range(short type, off_t start, off_t length) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
}

}  // namespace

HostClaims::HostClaims(const std::string& file) : path_(file), own_start_(pick_own_range()) {
  const ForkGuard no_fork;
  const LockGuard locked(all_claims_mutex);
  if (all_claims == nullptr) all_claims = new std::set<HostClaims*>;
  all_claims->insert(this);
}

HostClaims::~HostClaims() {
  const ForkGuard no_fork;
  const LockGuard locked(all_claims_mutex);
  all_claims->erase(this);
  file_.close();
}

void HostClaims::close_all_in_child() noexcept {
  if (all_claims == nullptr) return;
  for (const HostClaims* claims : *all_claims) claims->file_.close();
}

bool HostClaims::is_open() noexcept {
  if (must_open_) {
    const ForkGuard no_fork;
    file_ = OwnDescriptor(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
    must_open_ = file_.get() < 0 && lacks_descriptors(errno);
  }
  return file_.is_still_ours();
}

void HostClaims::publish(size_t bytes) noexcept {
  if (!is_open()) return;
  const auto length = static_cast<off_t>(round_up(bytes, MiB) / MiB);
  struct flock held = range(F_RDLCK, own_start_, length);
  struct flock rest = range(F_UNLCK, own_start_ + length, range_length - length);
  if (length > 0) fcntl(file_.get(), F_OFD_SETLK, &held);
  fcntl(file_.get(), F_OFD_SETLK, &rest);
}

size_t HostClaims::of_others() noexcept {
  if (!is_open()) return 0;
  return locked_between(first_offset, first_offset + range_count * range_length) * MiB;
}

/// Returns how many bytes other processes have locked between two offsets. F_OFD_GETLK reports just
/// one conflicting lock, which needn't be the lowest and is never our own, so the search continues
/// on both sides of that lock.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than there are processes.
size_t HostClaims::locked_between(off_t start, off_t end) const noexcept {
  struct flock found = range(F_WRLCK, start, end - start);
  if (start >= end || fcntl(file_.get(), F_OFD_GETLK, &found) != 0 || found.l_type == F_UNLCK ||
      found.l_start < start || found.l_len == 0) {
    return 0;
  }
  return static_cast<size_t>(found.l_len) + locked_between(start, found.l_start) +
         locked_between(found.l_start + found.l_len, end);
}

void HostClaims::lock() noexcept {
  for (int tries = 0; tries < 100 && is_open(); ++tries) {
    if (flock(file_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void HostClaims::unlock() noexcept {
  if (file_.is_still_ours()) flock(file_.get(), LOCK_UN);
}

}  // namespace spillway
