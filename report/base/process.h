// The identity of this process, as reports record it: host, pid, command line, and the job, rank
// and run that the process belongs to.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace spillway {

struct Process {
  static constexpr size_t most_words = 4096;  ///< The most entries in `command`.

  int pid = 0;
  std::string host;
  std::optional<std::uint64_t> rank;   ///< From MPI, Slurm or torchrun.
  std::optional<std::uint64_t> ranks;  ///< The number of ranks in the job.
  std::string job;  ///< The scheduler's or torchrun's id for the job. Empty outside a job.
  std::vector<std::string> command;

  /// Identifies the run, which is a preloaded process together with all its preloaded descendants.
  /// The processes of one run must not overwrite each other's reports and traces.
  std::string run;

  /// The working directory and the time at which the library was loaded.
  std::string folder;
  std::chrono::system_clock::time_point started;

  /// When the first process of the run started, or a little later.
  std::chrono::system_clock::time_point run_started;

  static Process current();

  /// Returns the time since `started`.
  double seconds() const;
};

/// Returns how many ranks of this process's job run on this host, or 1 outside a job.
std::uint64_t ranks_on_this_host();

int kernel_thread_id() noexcept;

/// Returns the kernel's name for a thread of this process. The first thread is always "main", and a
/// thread that has ended gives an empty string.
std::string thread_name(int thread_id);

}  // namespace spillway
