// One device's requests, as the CSV of RMM's logging adaptor. docs/traces.md defines it.
#pragma once

#include <optional>
#include <string>

#include "pools/journal.h"
#include "report/files.h"
#include "report/process.h"

namespace spillway {

/// Each line is written at once, so that a crash loses none. A failure costs one warning, and ends
/// the trace after its last whole line.
class TraceFile final : public Journal {
 public:
  /// Every device but the first that a process uses adds its ordinal to the name.
  TraceFile(std::string_view pattern, const Process& process, std::optional<int> further_device);

  void note(Action action, Address address, size_t bytes,
            const StreamUsage& stream) noexcept override;

 private:
  /// Sets `path_` to the name that it took.
  int open_for(const Process& process);
  void write(std::string_view line) noexcept;
  void give_up(const char* why) noexcept;

  std::string path_;
  FileDescriptor file_;
  struct stat opened_ {};
  bool failed_ = false;
  long seconds_ahead_of_utc_ = 0;
};

}  // namespace spillway
