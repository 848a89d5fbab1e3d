#include "report/base/process.h"

#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>

#include "report/base/files.h"
#include "report/base/text.h"

namespace spillway {
namespace {

/// The working directory and the time when the library is loaded. They are recorded that early
/// because the program may change its directory before its first CUDA call.
struct AtLoad {
  AtLoad() noexcept {
    if (getcwd(folder.data(), folder.size()) == nullptr) folder = {'.'};
  }
  std::array<char, PATH_MAX> folder{};
  std::chrono::system_clock::time_point time = std::chrono::system_clock::now();
};

/// The first call records the facts. That is normally the call from `note_load`, but another
/// library's constructor may use CUDA before Spillway's constructors have run.
const AtLoad& at_load() noexcept {
  static const AtLoad facts;
  return facts;
}

[[gnu::constructor]] void note_load() { at_load(); }

/// Returns the value of the first of these environment variables that is set and not empty.
std::string_view first_env_value(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return value;
  }
  return {};
}

std::string proc_file(std::uint64_t pid, const char* name) {
  return read_file("/proc/" + std::to_string(pid) + '/' + name);
}

/// Returns a numeric field of /proc/PID/stat, numbered as in proc(5), or 0 if it can't be read.
std::uint64_t stat_field(std::uint64_t pid, size_t field) {
  const std::string stat = proc_file(pid, "stat");
  const size_t name_end = stat.rfind(')');  // the name, field 2, may hold spaces
  if (name_end == std::string::npos) return 0;
  const auto fields = split(std::string_view(stat).substr(name_end), ' ');
  return field - 2 < fields.size() ? whole_number(fields[field - 2]).value_or(0) : 0;
}

bool is_preloaded(std::uint64_t pid) {
  const std::string environment = proc_file(pid, "environ");
  return std::ranges::any_of(split(environment, '\0'), [](std::string_view entry) {
    return entry.starts_with("LD_PRELOAD=") && entry.find("libspillway") != std::string_view::npos;
  });
}

/// Converts a start time from /proc/PID/stat, in whole clock ticks since boot, to wall-clock time.
/// Returns the end of that tick, so the result is never before the true start.
std::chrono::system_clock::time_point end_of_tick(std::uint64_t tick) {
  timespec up{};
  clock_gettime(CLOCK_BOOTTIME, &up);
  const auto booted = std::chrono::system_clock::now() - std::chrono::seconds(up.tv_sec) -
                      std::chrono::nanoseconds(up.tv_nsec);
  const auto milliseconds = static_cast<long>(tick + 1) * 1000 / sysconf(_SC_CLK_TCK);
  return booted + std::chrono::milliseconds(milliseconds);
}

/// Sets `run` and `run_started`. The run is named after the host, and the pid and start time of the
/// oldest ancestor in an unbroken line of preloaded processes.
void find_run(Process& process) {
  constexpr size_t parent_field = 4;
  constexpr size_t start_field = 22;
  auto eldest = static_cast<std::uint64_t>(process.pid);
  for (auto parent = stat_field(eldest, parent_field); is_preloaded(parent);
       parent = stat_field(parent, parent_field)) {
    eldest = parent;
  }
  const std::uint64_t tick = stat_field(eldest, start_field);
  process.run = process.host + ':' + std::to_string(eldest) + ':' + std::to_string(tick);
  process.run_started = tick != 0 ? std::min(process.started, end_of_tick(tick)) : process.started;
}

/// Sets `rank` and `ranks` from the launcher's environment variables. torchrun and mpirun can run
/// inside a Slurm step, so the variables of the innermost launcher are tried first.
void find_rank(Process& process) {
  constexpr std::pair<const char*, const char*> ranks_and_sizes[] = {
      {"RANK", "WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {"PMIX_RANK", "PMI_SIZE"},
      {"PMI_RANK", "PMI_SIZE"},
      {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
      {"PALS_RANKID", "PMI_SIZE"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
  for (const auto& [rank, size] : ranks_and_sizes) {
    if (first_env_value({rank}).empty()) continue;
    process.rank = whole_number(first_env_value({rank}));
    process.ranks = whole_number(first_env_value({size}));
    // Under `srun --mpi=pmix`, only Slurm gives the size.
    if (!process.ranks && rank == std::string_view("PMIX_RANK") &&
        first_env_value({rank}) == first_env_value({"SLURM_PROCID"}))
      process.ranks = whole_number(first_env_value({"SLURM_STEP_NUM_TASKS"}));
    return;
  }
}

/// Reads this node's entry of SLURM_STEP_TASKS_PER_NODE. A value of "4(x2),3" means four tasks on
/// each of the first two nodes, and three on the third. Returns 1 outside Slurm.
std::uint64_t slurm_tasks_on_this_node() {
  std::uint64_t node = whole_number(first_env_value({"SLURM_NODEID"})).value_or(0);
  for (const std::string_view group : split(first_env_value({"SLURM_STEP_TASKS_PER_NODE"}), ',')) {
    const size_t times = group.find('x');
    const std::uint64_t nodes =
        times == std::string_view::npos ? 1 : leading_number(group.substr(times + 1)).value_or(1);
    if (node < nodes) return leading_number(group).value_or(1);
    node -= nodes;
  }
  return 1;
}

}  // namespace

Process Process::current() {
  Process process;
  process.pid = getpid();
  if (utsname names{}; uname(&names) == 0) process.host = names.nodename;
  find_rank(process);
  process.job = first_env_value({"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID"});
  const std::string command = read_file("/proc/self/cmdline");
  std::vector<std::string_view> words = split(command, '\0');
  // A program that sets its process title, as Ray and vLLM do, pads the rest of its command line
  // with zeros. Drop the empty words that result.
  const auto is_blank = [](std::string_view word) { return trimmed(word).empty(); };
  if (!words.empty() && std::all_of(words.begin() + 1, words.end(), is_blank)) {
    words = {trimmed(words.front())};
  }
  const size_t listed = std::min(words.size(), Process::most_words);
  process.command.assign(words.begin(), words.begin() + static_cast<long>(listed));
  if (listed < words.size()) {
    process.command.back() = "(and " + std::to_string(words.size() - listed + 1) + " more)";
  }
  process.folder = at_load().folder.data();
  process.started = at_load().time;
  find_run(process);
  return process;
}

double Process::seconds() const {
  return std::chrono::duration<double>(std::chrono::system_clock::now() - started).count();
}

std::uint64_t ranks_on_this_host() {
  const auto ranks = whole_number(
      first_env_value({"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                       "MV2_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE"}));
  return std::max<std::uint64_t>(ranks ? *ranks : slurm_tasks_on_this_node(), 1);
}

int kernel_thread_id() noexcept { return static_cast<int>(syscall(SYS_gettid)); }

std::string thread_name(int thread_id) {
  if (thread_id == getpid()) return "main";
  return std::string(trimmed(read_file("/proc/self/task/" + std::to_string(thread_id) + "/comm")));
}

}  // namespace spillway
