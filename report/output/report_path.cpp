#include "report/output/report_path.h"

#include <sys/stat.h>

namespace spillway {
namespace {

std::optional<std::string> placeholder(std::string_view letter, const Process& process) {
  if (letter == "h") return process.host;
  if (letter == "p") return std::to_string(process.pid);
  if (letter == "r") return std::to_string(process.rank.value_or(0));
  if (letter == "j") return process.job.empty() ? "0" : process.job;
  if (letter == "%") return "%";
  return {};
}

bool is_folder(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

}  // namespace

std::optional<std::string> expand_pattern(std::string_view pattern, const Process& process) {
  std::string path;
  for (size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] != '%') {
      path += pattern[at];
    } else if (const auto value = placeholder(pattern.substr(++at, 1), process)) {
      path += *value;
    } else {
      return {};
    }
  }
  return path;
}

std::string report_path(std::string_view pattern, const Process& process,
                        std::string_view name_in_folder) {
  std::string path = expand_pattern(pattern, process).value();
  if (!path.starts_with('/')) path = process.folder + '/' + path;
  if (!path.ends_with('/') && is_folder(path)) path += '/';
  if (path.ends_with('/')) path += expand_pattern(name_in_folder, process).value();
  return path;
}

bool path_depends_on_pid(std::string_view pattern, const Process& process) {
  Process another = process;
  ++another.pid;
  return report_path(pattern, another) != report_path(pattern, process);
}

std::string unique_name_suffix(const Process& process, int attempt) {
  if (attempt == 0) return {};
  std::string mark = '-' + std::to_string(process.pid);
  return attempt == 1 ? mark : mark.append("-").append(std::to_string(attempt));
}

std::string before_extension(std::string path, const std::string& infix) {
  const size_t name = path.rfind('/') + 1;
  const size_t dot = path.rfind('.');
  return path.insert(dot != std::string::npos && dot > name ? dot : path.size(), infix);
}

}  // namespace spillway
