// Plain file access. The standard streams would cost every preloaded process their start-up.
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

/// A descriptor that stays open while the program runs. The program may close a descriptor that it
/// never opened, and then get its number for a file of its own.
class OwnDescriptor {
 public:
  OwnDescriptor() = default;
  explicit OwnDescriptor(int number) noexcept : number_(number) {
    if (number >= 0) fstat(number, &opened_);
  }

  /// The copy gets none of the standard streams' numbers, which the program may have closed.
  static OwnDescriptor copy_of(const FileDescriptor& file) noexcept {
    return OwnDescriptor(fcntl(file.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  }

  int get() const noexcept { return number_; }
  void close() const noexcept {
    if (is_still_ours()) ::close(number_);
  }

  bool is_still_ours() const noexcept {
    struct stat now {};
    return number_ >= 0 && fstat(number_, &now) == 0 && now.st_dev == opened_.st_dev &&
           now.st_ino == opened_.st_ino;
  }

 private:
  int number_ = -1;
  struct stat opened_ {};
};

/// Whether an `open` that failed with this `errno` says nothing about the file.
constexpr bool lacks_descriptors(int error) { return error == EMFILE || error == ENFILE; }

/// About the first `most` bytes of a file. Nothing, with `errno` set, if it can't be opened.
std::string read_file(const std::string& path, size_t most = unlimited);

/// False, with `errno` set, if not all of `text` could be written. Raises no signal.
bool write_all(int descriptor, std::string_view text) noexcept;

/// A device, a pipe, or a name such as /dev/stdout: replacing it would destroy it.
bool is_output_stream(const std::string& path);

/// Opens such a file for appending, as `open` would. A pipe must have a reader already.
int open_output_stream(const std::string& path);

std::chrono::system_clock::time_point last_written(const struct stat& status);

/// Creates the folders that `path` lies in. A failure shows when the file is opened.
void create_folders_for(const std::string& path);

}  // namespace spillway
