#include "interpose/sharing/other_processes.h"

#include <dlfcn.h>

#include <future>

#include "interpose/driver/nvml_abi.h"
#include "pools/base/no_cancellation.h"
#include "report/base/files.h"
#include "report/base/fork_guard.h"
#include "report/base/start_thread.h"
#include "report/base/text.h"
#include "report/output/live_page.h"

namespace spillway {
namespace {

constexpr size_t most_named = 3;

/// NVML gives the host's pids. In a container those name other processes or none, which shows in
/// that this process's own pid is missing.
std::vector<nvml::Process> ask_nvml(const std::string& uuid) {
  void* library = nullptr;
  {
    const ForkGuard no_fork;
    library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
  }
  const auto call = [library]<class... Arguments>(const char* name, Arguments... arguments) {
    auto* function = reinterpret_cast<nvml::Result (*)(Arguments...)>(dlsym(library, name));
    return function != nullptr && function(arguments...) == nvml::success;
  };
  if (library == nullptr || !call("nvmlInit_v2")) return {};
  std::vector<nvml::Process> processes(1024);
  auto count = static_cast<unsigned>(processes.size());
  nvml::Device device = nullptr;
  const bool has_list =
      call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device) &&
      call("nvmlDeviceGetComputeRunningProcesses", device, &count, processes.data());
  call("nvmlShutdown");  // NVML counts these calls, so the program's own use of it goes on.
  processes.resize(has_list ? count : 0);
  const auto own = static_cast<std::uint32_t>(getpid());
  if (std::ranges::count(processes, own, &nvml::Process::pid) == 0) processes.clear();
  return processes;
}

/// Returns the start of a process's command, such as `python -m ipykernel_launcher`. Reports get
/// passed around, so it stops at the first option or address, which may hold a key or a password.
std::string command_of(int pid) {
  constexpr size_t most_words = 4;
  constexpr size_t longest = 200;
  const std::string line = read_file("/proc/" + std::to_string(pid) + "/cmdline", 4 * KiB);
  std::string command;
  size_t words = 0;
  for (const std::string_view argument : split(line, '\0')) {
    // Some programs rewrite their command as one argument with spaces in it.
    for (const std::string_view word : split(argument, ' ')) {
      const bool is_option = word.starts_with('-') && word != "-m" && word != "-u";
      const bool is_value = words > 0 && word.find_first_of("=:@") != std::string_view::npos;
      if (is_option || is_value || ++words > most_words) return command.substr(0, longest);
      command.append(command.empty() ? "" : " ") += word;
    }
  }
  return command.substr(0, longest);
}

/// NVML doesn't count managed memory, and the live pages don't count contexts. So each process is
/// given the largest figure that any source has for it.
std::vector<OtherProcess> search(const std::string& uuid, std::map<int, size_t> bytes_by_pid) {
  const auto note = [&](int pid, size_t bytes) {
    bytes_by_pid[pid] = std::max(bytes_by_pid[pid], bytes);
  };
  for (const nvml::Process& each : ask_nvml(uuid)) {
    if (each.bytes != unlimited) note(static_cast<int>(each.pid), each.bytes);
  }
  for (const auto& [pid, bytes] : bytes_in_live_pages(uuid)) note(pid, bytes);
  std::vector<OtherProcess> found;
  for (const auto& [pid, bytes] : bytes_by_pid) {
    if (pid != getpid() && bytes > 0) found.push_back({pid, {}, bytes});
  }
  std::ranges::stable_sort(found, std::greater(), &OtherProcess::bytes);
  found.resize(std::min(found.size(), most_named));
  for (OtherProcess& each : found) each.command = command_of(each.pid);
  return found;
}

}  // namespace

std::vector<OtherProcess> find_other_processes(const std::string& uuid,
                                               std::map<int, size_t> known) {
  using Task = std::packaged_task<std::vector<OtherProcess>()>;
  auto task =
      std::make_unique<Task>([uuid, known = std::move(known)] { return search(uuid, known); });
  auto answer = task->get_future();
  const auto run = [](void* argument) -> void* {
    (*std::unique_ptr<Task>(static_cast<Task*>(argument)))();
    return nullptr;
  };
  if (start_thread(run, task.get()) != 0) return {};
  std::ignore = task.release();
  const NoCancellation no_cancellation;
  if (answer.wait_for(std::chrono::seconds(1)) != std::future_status::ready) return {};
  return answer.get();
}

}  // namespace spillway
