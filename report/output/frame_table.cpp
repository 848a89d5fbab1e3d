#include "report/output/frame_table.h"

#include "report/stacks/notebook_cells.h"

namespace spillway {
namespace {

using Json = FrameTable::Json;

Json json_of_python(const Frame& frame) {
  Json json{{"kind", "python"},
            {"file", frame.module->path},
            {"line", frame.offset},
            {"function", frame.symbol}};
  if (const auto line = NotebookCells::all().find(frame.module->path, frame.offset)) {
    json["cell"] = line->cell;
    json["text"] = line->text;
  }
  return json;
}

Json json_of(const Frame& frame) {
  if (frame.kind == Frame::Kind::backward) return {{"kind", "backward"}};
  if (frame.kind == Frame::Kind::range) return {{"kind", "range"}, {"name", frame.symbol}};
  if (frame.kind == Frame::Kind::unrecorded) {
    return {{"kind", "unrecorded"}, {"name", frame.symbol}};
  }
  if (frame.kind == Frame::Kind::python) return json_of_python(frame);
  const ModuleFile generated_code;
  const ModuleFile& module = frame.module != nullptr ? *frame.module : generated_code;
  Json json{{"module", module.path},
            {"build_id", module.build_id},
            {"offset", frame.offset},
            {"symbol", frame.symbol}};
  if (!module.stamp.empty()) json["stamp"] = module.stamp;
  return json;
}

}  // namespace

Json FrameTable::indices_of(Stack stack) {
  Json indices = Json::array();
  for (const Frame* frame : stack) {
    const auto [entry, is_new] = indices_.try_emplace(frame, frames_.size());
    if (is_new) frames_.push_back(json_of(*frame));
    indices.push_back(entry->second);
  }
  return indices;
}

void FrameTable::add_both_forms(Json& owner, Stack stack) {
  Json& frames = owner["frames"] = Json::array();
  for (const Frame* frame : stack) {
    if (frame->kind == Frame::Kind::compiled) frames.push_back(json_of(*frame));
  }
  if (frames.size() < stack.size()) owner["stack"] = indices_of(stack);
}

}  // namespace spillway
