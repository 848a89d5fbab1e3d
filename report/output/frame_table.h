// Builds a report's `frame_table`, which lists each distinct frame once. Stacks refer to frames by
// their index in the table.
#pragma once

#include <map>
#include <nlohmann/json.hpp>

#include "report/stacks/frame.h"

namespace spillway {

class FrameTable {
 public:
  using Json = nlohmann::ordered_json;

  Json indices_of(Stack stack);

  /// Adds `stack` to `owner` in two forms. `frames` spells out the machine-code frames alone, as in
  /// earlier releases. `stack` indexes the table, and is added only if there are other kinds of
  /// frame.
  void add_both_forms(Json& owner, Stack stack);

  const Json& frames() const noexcept { return frames_; }

 private:
  Json frames_ = Json::array();
  std::map<const Frame*, size_t> indices_;
};

}  // namespace spillway
