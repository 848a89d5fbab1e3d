#include "report/base/files.h"

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <memory>

namespace spillway {
namespace {

/// Blocks SIGPIPE and SIGXFSZ in the calling thread for the length of a scope. A write to a closed
/// pipe, or beyond RLIMIT_FSIZE, raises one of them, which would end the program or run its
/// handler. Spillway's own writes should just fail.
class WriteSignalBlocker {
 public:
  WriteSignalBlocker() noexcept {
    sigset_t held;
    sigemptyset(&held);
    for (const int signal : signals) sigaddset(&held, signal);
    pthread_sigmask(SIG_BLOCK, &held, &mask_before_);
    sigpending(&pending_before_);
  }
  WriteSignalBlocker(WriteSignalBlocker&&) = delete;
  ~WriteSignalBlocker() { pthread_sigmask(SIG_SETMASK, &mask_before_, nullptr); }

  /// Call this after a failed write. It consumes the signal that the write raised, which would
  /// otherwise be delivered once unblocked. If the same signal was pending before the write, it is
  /// the program's and stays pending. Preserves `errno`.
  void discard_raised_signal() const noexcept {
    const int error = errno;
    const int signal = error == EPIPE ? SIGPIPE : SIGXFSZ;
    if ((error != EPIPE && error != EFBIG) || sigismember(&pending_before_, signal) == 1) return;
    sigset_t ours;
    sigemptyset(&ours);
    sigaddset(&ours, signal);
    const timespec no_wait{};
    sigtimedwait(&ours, nullptr, &no_wait);
    errno = error;
  }

 private:
  static constexpr std::array<int, 2> signals{SIGPIPE, SIGXFSZ};
  sigset_t mask_before_{};
  sigset_t pending_before_{};
};

}  // namespace

std::string read_file(const std::string& path, size_t most) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  if (!file.is_open()) return text;
  // The buffer is on the heap, because the calling thread's stack may be small.
  std::string buffer(4 * KiB, '\0');
  while (text.size() < most) {
    const ssize_t count = read(file.get(), buffer.data(), buffer.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) break;
    text.append(buffer.data(), static_cast<size_t>(count));
  }
  return text;
}

bool write_all(int descriptor, std::string_view text) noexcept {
  const WriteSignalBlocker held;
  while (!text.empty()) {
    const ssize_t count = write(descriptor, text.data(), text.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) held.discard_raised_signal();
    if (count <= 0) return false;
    text.remove_prefix(static_cast<size_t>(count));
  }
  return true;
}

std::string resolve_symlinks(const std::string& path) {
  const std::unique_ptr<char, void (*)(void*)> resolved(realpath(path.c_str(), nullptr), std::free);
  return resolved != nullptr ? resolved.get() : path;
}

bool is_special_file(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return false;
  if (!S_ISREG(status.st_mode)) return true;
  return (path.starts_with("/dev/") || path.starts_with("/proc/")) &&
         lstat(path.c_str(), &status) == 0 && S_ISLNK(status.st_mode);
}

int open_special_file(const std::string& path) {
  // O_NONBLOCK keeps `open` from waiting for a pipe's reader. F_SETFL then clears the flag, so that
  // writes to a full pipe wait instead of failing.
  const int file = open(path.c_str(), O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
  if (file >= 0) fcntl(file, F_SETFL, O_APPEND);
  return file;
}

std::chrono::system_clock::time_point last_written(const struct stat& status) {
  return std::chrono::system_clock::time_point(std::chrono::seconds(status.st_mtim.tv_sec) +
                                               std::chrono::nanoseconds(status.st_mtim.tv_nsec));
}

void create_folders_for(const std::string& path) {
  for (size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    mkdir(path.substr(0, end).c_str(), 0777);
  }
}

}  // namespace spillway
