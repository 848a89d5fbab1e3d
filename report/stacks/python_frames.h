// Turns running Python frames into `Frame`s, which have a file, a function and a line. Each
// distinct frame is stored once.
#pragma once

#include <map>
#include <set>

#include "report/stacks/frame.h"
#include "report/stacks/python_interpreter.h"

namespace spillway {

class PythonFrames {
 public:
  /// Returns the frame for `call`, or null if that frame is new and `may_add` is false. A frame
  /// without a line number, such as one of Python's own helpers, gets line 0.
  const Frame* frame_of(const PythonInterpreter& python, const PythonCall& call, bool may_add);

 private:
  /// Finding a line number is slow, so results are cached by the code object's address and the
  /// instruction. But Python frees code objects and reuses their addresses, for example for each
  /// cell of a notebook. So an entry also keeps the code's details, which are compared on every
  /// hit. All threads share the cache, under the lock that `PythonInterpreter` requires.
  struct Cached {
    const void* code = nullptr;
    int instruction = 0;
    int first_line = 0;
    std::string file;
    std::string name;
    std::string line_table;  ///< Only the first bytes of the table.
    const Frame* frame = nullptr;
  };

  const Frame* intern(const PythonCode& code, int line, bool may_add);

  std::vector<Cached> cache_;
  std::set<ModuleFile> files_;
  std::map<std::tuple<std::string, std::string, int>, Frame> frames_;
};

}  // namespace spillway
