#include "interpose/process/holder_search.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include <nlohmann/json.hpp>

#include "interpose/callers/running_python.h"
#include "interpose/process/library.h"
#include "interpose/process/python_thread.h"
#include "report/base/files.h"

namespace spillway {
namespace {

using namespace std::chrono_literals;

/// The search stops by itself after two seconds, unless it is waiting for a lock of the program's.
constinit PythonThread searcher{10s};

/// A main thread that is idle, or inside one long call, never gets to the pending call.
constexpr auto longest_wait_for_main_thread = 500ms;

constinit std::atomic<size_t> bytes_for_next_search{0};

constexpr const char* searching = "searching";
constexpr const char* done = "done";
constinit std::atomic<const char*> outcome{done};

/// The bytes of PyTorch's tensors, or of all allocations on a device that has no tensors.
size_t bytes_live() {
  size_t bytes = 0;
  for_each_device([&](Device& device) {
    const auto tensors = device.tensors().live_and_cached();
    bytes += tensors ? tensors->first : device.allocator().bytes_in_use();
  });
  return bytes;
}

/// Returns the path of the script that does the search, or an empty string. `make` puts the Python
/// package beside the library, and pip puts the library inside the package.
///
/// The script must have the library's owner. A copy of the library may lie in a folder such as
/// /tmp, where any other user could put a script for it to run.
std::string find_script() {
  Dl_info own{};
  struct stat of_library {};
  if (dladdr(&searcher, &own) == 0 || stat(own.dli_fname, &of_library) != 0) return {};
  const std::string library = resolve_symlinks(own.dli_fname);
  for (const char* package : {"python/spillway", ".."}) {
    std::string script =
        resolve_symlinks(library.substr(0, library.rfind('/') + 1) + package + "/heap/attach.py");
    struct stat of_script {};
    if (stat(script.c_str(), &of_script) == 0 && of_script.st_uid == of_library.st_uid)
      return script;
  }
  return {};
}

const char* search() {
  const std::string script = find_script();
  if (script.empty()) return "Spillway's Python package isn't installed beside its library";
  const bool is_paused = searcher.wait_until_main_thread_is_held(longest_wait_for_main_thread);
  const std::string source = read_file(script);
  const std::string argument = nlohmann::json{bytes_live(), is_paused}.dump();
  std::string answer;
  running_python::with_gil([&] { answer = running_python::run_script(script, source, argument); });
  if (!nlohmann::json::parse(answer, nullptr, false).is_array()) {
    log(LogLevel::info, "the search for holders failed: %s", answer.c_str());
    return "the search failed in its Python, and SPILLWAY_LOG=info makes it print the reason";
  }
  Library::running()->reporter().add_holders(std::move(answer));
  return done;
}

bool has_a_framework_with_holders() {
  return std::ranges::any_of(Library::running()->callers().frameworks(), [](const auto& module) {
    return module.second == "PyTorch" || module.second == "JAX";
  });
}

/// Returns whether a search is now running.
bool start_search() {
  return searcher.start([] { outcome = search(); }) || searcher.is_running();
}

}  // namespace

void search_for_holders_if_due() {
  // SPILLWAY_STACKS=0 asks Spillway never to look into the program.
  if (Library::running()->settings().stacks == 0U || searcher.is_running()) return;
  const size_t live = bytes_live();
  if (live < bytes_for_next_search || Captures::any()) return;
  bytes_for_next_search = live + live / 4 + 1;
  if (has_a_framework_with_holders()) start_search();
}

std::string answer_holders_command(bool starts) {
  if (starts && !has_a_framework_with_holders()) return "it has used neither PyTorch nor JAX";
  if (starts && Captures::any()) return "it is capturing a CUDA graph, so try again";
  if (starts && !start_search()) return "it isn't running Python";
  return searcher.is_running() ? searching : outcome.load();
}

}  // namespace spillway
