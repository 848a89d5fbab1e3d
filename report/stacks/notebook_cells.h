// The names and texts of a notebook's cells. IPython compiles each cell under a made-up file name,
// such as /tmp/ipykernel_28385/3995642068.py, which means nothing to the user and isn't a file.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pools/base/spin_lock.h"
#include "report/base/fork_guard.h"
#include "report/base/text.h"

namespace spillway {

class NotebookCells {
 public:
  struct Line {
    std::string cell;  ///< The cell's name, such as "Cell In[3]".
    std::string text;
  };

  /// The table is never destroyed, because the final report is written after `main` has returned.
  static NotebookCells& all() {
    static auto* const cells = new NotebookCells;
    return *cells;
  }

  void add(const std::string& file, std::string name, std::string_view source) {
    Cell cell{std::move(name)};
    for (const std::string_view line : split(source, '\n')) {
      cell.lines.emplace_back(trimmed(line).substr(0, longest_line));
    }
    const ForkGuard no_fork;
    const LockGuard locked(lock_);
    cells_[file] = std::move(cell);
  }

  /// Returns nothing unless `file` is a cell. Lines are numbered from 1.
  std::optional<Line> find(const std::string& file, size_t line) {
    const ForkGuard no_fork;
    const LockGuard locked(lock_);
    const auto found = cells_.find(file);
    if (found == cells_.end()) return std::nullopt;
    const auto& [name, lines] = found->second;
    return Line{name, line - 1 < lines.size() ? lines[line - 1] : ""};
  }

 private:
  static constexpr size_t longest_line = 200;

  struct Cell {
    std::string name;
    std::vector<std::string> lines;
  };

  Mutex lock_;
  std::map<std::string, Cell> cells_ GUARDED_BY(lock_);
};

}  // namespace spillway
