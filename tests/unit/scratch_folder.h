// A folder that lasts for one test.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>

namespace spillway::test {

struct ScratchFolder {
  ScratchFolder() { root = std::filesystem::canonical(mkdtemp(root.data())); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(root, ignored);
  }

  /// `name` starts with a slash.
  void put(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
    std::ofstream(root + name) << text;
  }

  std::set<std::string> names() const {
    std::set<std::string> found;
    for (const auto& entry : std::filesystem::directory_iterator(root)) {
      found.insert(entry.path().filename());
    }
    return found;
  }

  std::string root = std::filesystem::temp_directory_path() / "spillway-XXXXXX";
};

}  // namespace spillway::test
