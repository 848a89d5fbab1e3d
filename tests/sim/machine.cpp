#include "tests/sim/machine.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <sstream>

namespace sim {
namespace {

std::string variable(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

/// As in the driver, the list ends at the first entry that names no further card.
std::vector<int> visible_cards(int count) {
  std::vector<int> cards;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) {
    cards.resize(count);
    std::iota(cards.begin(), cards.end(), 0);
    return cards;
  }
  std::istringstream entries(list);
  for (int index = 0; entries >> index && index >= 0 && index < count; entries.ignore()) {
    if (std::ranges::count(cards, index) > 0) break;
    cards.push_back(index);
  }
  return cards;
}

/// Only processes that share a card see the same UUID.
CUuuid uuid_of(const std::string& node, int index) {
  CUuuid uuid{};
  const size_t owner = std::hash<std::string>()(
      node.empty()
          ? std::to_string(getpid())
          : (std::filesystem::weakly_canonical(std::filesystem::absolute(node)) / "").string());
  uuid.bytes[0] = static_cast<char>(index);
  std::memcpy(uuid.bytes + sizeof uuid.bytes - sizeof owner, &owner, sizeof owner);
  return uuid;
}

}  // namespace

Machine::Machine() : features(',' + variable("SIMCUDA_FEATURES", "sam,managed") + ',') {
  const size_t capacity = std::stoul(variable("SIMCUDA_MIB", "1024")) << 20;
  const std::string node = variable("SIMCUDA_NODE", "");
  const int count = std::stoi(variable("SIMCUDA_DEVICES", "1"));
  for (const int index : visible_cards(count)) {
    const std::string file = node.empty() ? "" : node + "/device-" + std::to_string(index);
    contexts.push_back({.device = static_cast<CUdevice>(devices.size()), .primary = true});
    devices.push_back({.capacity = capacity,
                       .index = index,
                       .uuid = uuid_of(node, index),
                       .card = {capacity, file}});
  }
}

bool Machine::has(std::string_view feature) const {
  return features.find(',' + std::string(feature) + ',') != std::string::npos;
}

int Machine::pool_handle_types() const {
  return (has("no-export") ? 0 : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) |
         (has("fabric") ? CU_MEM_HANDLE_TYPE_FABRIC : 0);
}

Device& Machine::device(CUdevice ordinal) {
  require(ordinal >= 0 && static_cast<size_t>(ordinal) < devices.size(), CUDA_ERROR_INVALID_DEVICE);
  return devices[ordinal];
}

Context& Machine::context(CUcontext handle) {
  const auto found = std::ranges::find(contexts, handle, &Context::handle);
  require(found != contexts.end(), CUDA_ERROR_INVALID_CONTEXT);
  require(found->active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return *found;
}

[[gnu::weak]] bool is_cuda_11() { return false; }

Machine& machine() {
  static auto* only = new Machine;
  return *only;
}

std::vector<CUcontext>& context_stack() {
  // Kept for good, as the main thread's thread-locals are destroyed before the program's statics.
  static auto* all = new std::deque<std::vector<CUcontext>>;
  thread_local auto* stack = &all->emplace_back();
  return *stack;
}

Context& current_context() {
  require(!context_stack().empty(), CUDA_ERROR_INVALID_CONTEXT);
  return machine().context(context_stack().back());
}

}  // namespace sim
