#include "report/output/report_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "report/base/files.h"
#include "report/output/report_path.h"
#include "report/output/snapshot.h"

namespace spillway {
namespace {

[[noreturn]] void fail(int error = errno) {
  throw std::system_error(error, std::generic_category());
}

void append(const std::string& path, std::string_view text) {
  const FileDescriptor file(open_special_file(path));
  if (!file.is_open() || !write_all(file.get(), text)) fail();
}

/// A report file that is still being written. It is created with O_TMPFILE and has no name until it
/// is published, so a killed process leaves nothing behind. On a file system without O_TMPFILE,
/// such as NFS, the draft is a hidden file instead.
class Draft {
 public:
  Draft(const std::string& beside, const Process& process)
      : process_(process), file_(create_in(beside.substr(0, beside.rfind('/') + 1))) {}
  Draft(Draft&&) = delete;
  ~Draft() { unlink(hidden_path_.c_str()); }

  void write(std::string_view text) const {
    if (!file_.is_open() || !write_all(file_.get(), text)) fail();
    // Set the modification time from the precise clock. The kernel's own timestamp lags by
    // milliseconds, and `belongs_to_this_run` compares it with a process's start time.
    std::array<timespec, 2> times{};
    clock_gettime(CLOCK_REALTIME, times.data());
    times[1] = times[0];
    futimens(file_.get(), times.data());
    // A network file system may report a full disk only now.
    if (fdatasync(file_.get()) != 0 && errno != EINVAL) fail();
  }

  /// Gives the draft the name `path`. Returns false if a file that must be kept already has that
  /// name, and throws on other errors.
  bool publish_as(const std::string& path, bool keeps_earlier_runs) const {
    if (link_as(path)) return true;
    if (keeps_earlier_runs && access(path.c_str(), F_OK) == 0) return false;

    // The lock lets only one of several processes replace an earlier run's report.
    const FileDescriptor existing(open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
    if (existing.is_open()) {
      flock(existing.get(), LOCK_EX);
    } else if (errno != ENOENT) {
      return false;  // A file that this process can't open must not be replaced.
    }
    const int error = belongs_to_this_run(path) ? EEXIST : replace(path) ? 0 : errno;
    // `close` alone wouldn't release the lock if the program had just forked.
    flock(existing.get(), LOCK_UN);
    if (error != 0 && error != EEXIST) fail(error);
    return error == 0;
  }

  /// Puts the draft in the place of the file at `path`, which a reader never finds missing.
  void publish_over(const std::string& path) {
    if (hidden_path_.empty()) {
      const std::string hidden = hidden_path_in(path.substr(0, path.rfind('/') + 1));
      if (!link_as(hidden)) fail();
      hidden_path_ = hidden;
    }
    if (rename(hidden_path_.c_str(), path.c_str()) != 0) fail();
  }

 private:
  std::string hidden_path_in(const std::string& folder) const {
    return folder + ".spillway-" + process_.host + '-' + std::to_string(process_.pid) + ".tmp";
  }

  int create_in(const std::string& folder) {
    if (access("/proc/thread-self/fd", X_OK) == 0) {
      const int file = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
      if (file >= 0) return file;
    }
    hidden_path_ = hidden_path_in(folder);
    unlink(hidden_path_.c_str());
    return open(hidden_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  }

  bool link_as(const std::string& path) const {
    const std::string from =
        hidden_path_.empty() ? "/proc/thread-self/fd/" + std::to_string(file_.get()) : hidden_path_;
    return linkat(AT_FDCWD, from.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }

  /// Puts the draft in the place of the file at `path`. An O_TMPFILE draft has no name to pass to
  /// `rename`, so the old file is unlinked first.
  bool replace(const std::string& path) const {
    if (!hidden_path_.empty()) return rename(hidden_path_.c_str(), path.c_str()) == 0;
    unlink(path.c_str());
    return link_as(path);
  }

  /// Returns whether the file at `path` was written since this process started, or is an earlier
  /// report from another process of the same run.
  bool belongs_to_this_run(const std::string& path) const {
    struct stat status {};
    if (stat(path.c_str(), &status) != 0) return false;
    return last_written(status) >= process_.started ||
           is_report_of_run(read_file(path, 4 * KiB), process_.run);
  }

  const Process& process_;

  /// The path of the hidden file, or empty with O_TMPFILE. `create_in` sets it while `file_` is
  /// being initialized, so it must be declared first.
  std::string hidden_path_;
  FileDescriptor file_;
};

}  // namespace

std::string write_report_file(const std::string& path, unsigned number, std::string_view text,
                              const Process& process, bool keeps_earlier_runs) {
  if (is_special_file(path)) {
    append(path, text);
    return path;
  }
  // A report replaces a symbolic link's target, and not the link.
  const std::string base = resolve_symlinks(path);
  create_folders_for(base);
  const Draft draft(base, process);
  draft.write(text);

  const std::string suffix = number == 0 ? "" : '.' + std::to_string(number);
  for (int attempt = 0; attempt < most_attempts_at_a_name; ++attempt) {
    std::string candidate = before_extension(base, unique_name_suffix(process, attempt) + suffix);
    if (draft.publish_as(candidate, keeps_earlier_runs)) return candidate;
  }
  fail(EEXIST);
}

void rewrite_report_file(const std::string& path, std::string_view text, const Process& process) {
  if (!is_report_of_run(read_file(path, 4 * KiB), process.run)) return;
  Draft draft(path, process);
  draft.write(text);
  draft.publish_over(path);
}

}  // namespace spillway
