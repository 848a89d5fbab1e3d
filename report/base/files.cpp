#include "report/base/files.h"

#include <array>
#include <cerrno>
#include <csignal>

namespace spillway {
namespace {

/// A write to a closed pipe, or past the limit on file sizes, raises a signal that ends the program
/// or runs its handler. While one of these lives, such a write only fails.
class WriteSignalsHeld {
 public:
  WriteSignalsHeld() noexcept {
    sigset_t held;
    sigemptyset(&held);
    for (const int signal : signals) sigaddset(&held, signal);
    pthread_sigmask(SIG_BLOCK, &held, &mask_before_);
    sigpending(&pending_before_);
  }
  WriteSignalsHeld(WriteSignalsHeld&&) = delete;
  ~WriteSignalsHeld() { pthread_sigmask(SIG_SETMASK, &mask_before_, nullptr); }

  /// Takes away the signal that came with `errno`, unless the program had one waiting already.
  void discard_ours() const noexcept {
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
  std::string buffer(4 * KiB, '\0');  // The calling thread's stack may be small.
  while (text.size() < most) {
    const ssize_t count = read(file.get(), buffer.data(), buffer.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) break;
    text.append(buffer.data(), static_cast<size_t>(count));
  }
  return text;
}

bool write_all(int descriptor, std::string_view text) noexcept {
  const WriteSignalsHeld held;
  while (!text.empty()) {
    const ssize_t count = write(descriptor, text.data(), text.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) held.discard_ours();
    if (count <= 0) return false;
    text.remove_prefix(static_cast<size_t>(count));
  }
  return true;
}

bool is_output_stream(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return false;
  if (!S_ISREG(status.st_mode)) return true;
  return (path.starts_with("/dev/") || path.starts_with("/proc/")) &&
         lstat(path.c_str(), &status) == 0 && S_ISLNK(status.st_mode);
}

int open_output_stream(const std::string& path) {
  // Opening must not wait for a pipe's reader, but writing must.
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
