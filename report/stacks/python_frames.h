// The file, function and line of each running Python frame, each kept once.
#pragma once

#include <map>
#include <set>

#include "report/stacks/frame.h"
#include "report/stacks/python_interpreter.h"

namespace spillway {

class PythonFrames {
 public:
  /// Null for a new frame that may not be added. Python's own helper frames get line 0.
  const Frame* frame_of(const PythonInterpreter& python, const PythonCall& call, bool may_add);

 private:
  /// Finding a line is slow, so it is cached by the code's address. But code is freed and its
  /// address reused, as for each cell of a notebook, so an entry keeps what it was made from.
  struct Cached {
    const void* code = nullptr;
    int instruction = 0;
    int first_line = 0;
    std::string file;
    std::string name;
    std::string line_table;  ///< Only its start.
    const Frame* frame = nullptr;
  };

  const Frame* intern(const PythonCode& code, int line, bool may_add);

  std::vector<Cached> cache_;
  std::set<ModuleFile> files_;
  std::map<std::tuple<std::string, std::string, int>, Frame> frames_;
};

}  // namespace spillway
