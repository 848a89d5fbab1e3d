#include "report/stacks/python_frames.h"

#include "pools/base/cache_slot.h"

namespace spillway {

const Frame* PythonFrames::frame_of(const PythonInterpreter& python, const PythonCall& call,
                                    bool may_add) {
  constexpr unsigned cache_bits = 13;
  constexpr size_t line_table_bytes_compared = 256;
  if (cache_.empty()) cache_.resize(size_t{1} << cache_bits);
  const Address key = reinterpret_cast<Address>(call.code) + static_cast<Address>(call.instruction);
  Cached& cached = cache_[cache_slot(key, cache_bits)];

  const PythonCode code = python.code_of(call);
  const std::string_view line_table = code.line_table.substr(0, line_table_bytes_compared);
  if (cached.frame == nullptr || cached.code != call.code ||
      cached.instruction != call.instruction || cached.first_line != code.first_line ||
      cached.file != code.file.bytes || cached.name != code.name.bytes ||
      cached.line_table != line_table) {
    cached = {call.code,
              call.instruction,
              code.first_line,
              std::string(code.file.bytes),
              std::string(code.name.bytes),
              std::string(line_table),
              intern(code, std::max(python.line_of(call), 0), may_add)};
  }
  return cached.frame;
}

const Frame* PythonFrames::intern(const PythonCode& code, int line, bool may_add) {
  const std::tuple key(code.file.utf8(), code.name.utf8(), line);
  if (const auto known = frames_.find(key); known != frames_.end()) return &known->second;
  if (!may_add) return nullptr;
  const ModuleFile* file = &*files_.insert({.path = std::get<0>(key)}).first;
  const Frame frame{Frame::Kind::python, file, static_cast<Address>(line), std::get<1>(key)};
  return &frames_.emplace(key, frame).first->second;
}

}  // namespace spillway
