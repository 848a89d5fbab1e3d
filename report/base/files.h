// File access through POSIX descriptors. The library avoids iostreams, because their static
// initialization would slow the start of every process that it is preloaded into.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <string>
#include <string_view>

#include "pools/base/sizes.h"

namespace spillway {

/// Owns a descriptor for the length of a scope. A negative number means that the open failed.
class FileDescriptor {
 public:
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(FileDescriptor&&) = delete;
  ~FileDescriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

/// A descriptor that Spillway keeps open while the program runs. A program may close descriptors
/// that it never opened, and then get the same number for a file of its own. So this class
/// remembers the file's device and inode, and users check `is_still_ours` before they touch the
/// descriptor. The destructor doesn't close it.
class OwnDescriptor {
 public:
  OwnDescriptor() = default;
  explicit OwnDescriptor(int number) noexcept : number_(number) {
    if (number >= 0) fstat(number, &opened_);
  }

  /// Duplicates `file` to a number above 2. If the program has closed stdin, stdout or stderr, a
  /// descriptor of Spillway's must not take its place.
  static OwnDescriptor copy_of(const FileDescriptor& file) noexcept {
    return OwnDescriptor(fcntl(file.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  }

  int get() const noexcept { return number_; }
  void close() const noexcept {
    if (is_still_ours()) ::close(number_);
  }

  /// Returns whether the number still refers to the file that Spillway opened.
  bool is_still_ours() const noexcept {
    struct stat now {};
    return number_ >= 0 && fstat(number_, &now) == 0 && now.st_dev == opened_.st_dev &&
           now.st_ino == opened_.st_ino;
  }

 private:
  int number_ = -1;
  struct stat opened_ {};
};

/// Returns whether an `errno` means that the process or the system has run out of descriptors. Such
/// a failure says nothing about the file, so a later `open` may succeed.
constexpr bool lacks_descriptors(int error) { return error == EMFILE || error == ENFILE; }

/// Returns the contents of a file. Reading stops after `most` bytes, rounded up to a 4 KiB read. If
/// the file can't be opened, returns an empty string and leaves `errno` set.
std::string read_file(const std::string& path, size_t most = unlimited);

/// Writes all of `text`, or returns false with `errno` set. Never raises SIGPIPE or SIGXFSZ.
bool write_all(int descriptor, std::string_view text) noexcept;

/// Returns `path` with its symbolic links resolved, or unchanged if the file doesn't exist.
std::string resolve_symlinks(const std::string& path);

/// Returns whether `path` is a device, a pipe, or a link such as /dev/stdout. Such a path must be
/// written in place, because replacing it with a new file would destroy it.
bool is_special_file(const std::string& path);

/// Opens a path for which `is_special_file` is true, for appending. Returns the descriptor, or -1
/// with `errno` set. Fails for a pipe that has no reader yet.
int open_special_file(const std::string& path);

std::chrono::system_clock::time_point last_written(const struct stat& status);

/// Creates the missing parent folders of `path`. Errors are ignored here, as they show when the
/// caller opens the file.
void create_folders_for(const std::string& path);

}  // namespace spillway
