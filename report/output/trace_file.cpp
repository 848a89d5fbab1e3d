#include "report/output/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/xattr.h>

#include <array>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <ctime>

#include "report/base/log.h"
#include "report/output/report_path.h"

namespace spillway {
namespace {

constexpr std::array<const char*, 3> action_names{"allocate", "free", "allocate failure"};

std::string path_for(std::string_view pattern, const Process& process, std::optional<int> device) {
  std::string path = report_path(pattern, process, "spillway-%h-%p.csv");
  if (!device || is_special_file(path)) return path;
  return before_extension(path, std::string(".dev").append(std::to_string(*device)));
}

/// The CSV format has no field for the run that wrote the trace, so an extended attribute holds it.
constexpr const char* run_attribute = "user.spillway.run";

/// Returns whether `file` is being written by another trace, or was written during this run, and so
/// must be kept. As a side effect this takes the file's `flock`, which a trace then holds for as
/// long as it is open. On a file system without locks or extended attributes, only the modification
/// time decides.
bool is_another_trace_of_the_run(int file, const Process& process) {
  struct stat status {};
  if (flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return true;
  if (fstat(file, &status) != 0 || status.st_size == 0) return false;
  if (last_written(status) >= process.started) return true;
  std::array<char, 256> run{};
  if (fgetxattr(file, run_attribute, run.data(), run.size() - 1) >= 0) {
    return run.data() == process.run;
  }
  return errno == ENOTSUP && last_written(status) >= process.run_started;
}

}  // namespace

TraceFile::TraceFile(std::string_view pattern, const Process& process,
                     std::optional<int> further_device)
    : path_(path_for(pattern, process, further_device)),
      writer_(open_for(process, path_depends_on_pid(pattern, process)),
              [this](const char* why) { warn(why); }) {
  const time_t now = time(nullptr);
  if (tm local{}; localtime_r(&now, &local) != nullptr) seconds_ahead_of_utc_ = local.tm_gmtoff;
  log(LogLevel::info, "tracing to %s", path_.c_str());
  writer_.wait_for(writer_.add("Thread,Time,Action,Pointer,Size,Stream\n"));
}

int TraceFile::open_for(const Process& process, bool keeps_earlier_runs) {
  if (is_special_file(path_)) return open_special_file(path_);
  create_folders_for(path_);
  for (int attempt = 0; attempt < most_attempts_at_a_name; ++attempt) {
    const std::string name = before_extension(path_, unique_name_suffix(process, attempt));
    const int file = open(name.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0) return file;
    const bool is_kept = keeps_earlier_runs && lseek(file, 0, SEEK_END) > 0;
    if (!is_kept && !is_another_trace_of_the_run(file, process) && ftruncate(file, 0) == 0) {
      fsetxattr(file, run_attribute, process.run.data(), process.run.size(), 0);
      path_ = name;
      return file;
    }
    close(file);
  }
  errno = EEXIST;
  return -1;
}

void TraceFile::note(Action action, const TracedBlock& block, const Account& account) noexcept {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  const long second = (now.tv_sec + seconds_ahead_of_utc_) % (24L * 3600);
  std::array<char, 160> line{};
  std::snprintf(line.data(), line.size(),
                "%d,%02ld:%02ld:%02ld.%06ld,%s,0x%" PRIx64 ",%zu,0x%" PRIx64 "\n",
                kernel_thread_id(), second / 3600, second / 60 % 60, second % 60,
                now.tv_nsec / 1000, action_names[static_cast<size_t>(action)], block.trace_address,
                block.bytes, account.stream_handle);
  own_lines_end_ = writer_.add(line.data());
  last_noted_in_ = this;
}

void TraceFile::warn(const char* why) const noexcept {
  log(LogLevel::warn, "can't write the trace %s: %s; set SPILLWAY_TRACE to another path",
      path_.c_str(), why);
}

}  // namespace spillway
