// Who this process is, and which job and run it belongs to.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace spillway {

struct Process {
  static constexpr size_t most_words = 4096;  ///< Of `command`.

  int pid = 0;
  std::string host;
  std::optional<std::uint64_t> rank;   ///< From MPI, Slurm or torchrun.
  std::optional<std::uint64_t> ranks;  ///< How many the job has.
  std::string job;
  std::vector<std::string> command;

  /// The same for all processes that descend from one preloaded process.
  std::string run;

  /// These two are from the moment when the library was loaded.
  std::string folder;
  std::chrono::system_clock::time_point started;

  /// When the first process of the run started, or a little later.
  std::chrono::system_clock::time_point run_started;

  static Process current();

  double seconds() const;
};

/// How many ranks of this process's job share its host. 1 outside a job.
std::uint64_t ranks_on_this_host();

int kernel_thread_id() noexcept;

/// "main" for the process's first thread. Empty for a thread that has ended.
std::string thread_name(int thread_id);

}  // namespace spillway
