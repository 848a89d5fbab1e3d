// A libnvidia-ml.so.1 over the simulated driver, with the calls that tell of devices' memory. It
// follows nvml.h, and shares no declaration with the library under test.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <string>

#include "tests/sim/nvml/card_state.h"

#define NVML extern "C" [[gnu::visibility("default")]] int

namespace {

constexpr int success = 0;
constexpr int uninitialised = 1;
constexpr int invalid_argument = 2;
constexpr int not_found = 6;
constexpr int insufficient_size = 7;
constexpr int wrong_version = 25;

/// A real card has some memory that the driver keeps for itself, and that CUDA never counts.
constexpr std::uint64_t reserved = 16 << 20;

std::atomic<int> users{0};

/// A device's handle is its CUDA ordinal plus one.
using Handle = std::intptr_t;

int with_card(Handle handle, const void* answer, auto use) {
  if (users == 0) return uninitialised;
  CardState card;
  if (answer == nullptr || !simcuda_card_state(static_cast<int>(handle - 1), card)) {
    return invalid_argument;
  }
  return use(card);
}

int find_card(Handle* handle, auto is_wanted) {
  if (users == 0) return uninitialised;
  CardState card;
  for (int ordinal = 0; simcuda_card_state(ordinal, card); ++ordinal) {
    *handle = ordinal + 1;
    if (is_wanted(card)) return success;
  }
  return not_found;
}

std::string uuid_of(const CardState& card) {
  std::string text = "GPU";
  for (size_t at = 0; at < card.uuid.size(); ++at) {
    std::array<char, 3> digits{};
    std::snprintf(digits.data(), digits.size(), "%02x", static_cast<unsigned char>(card.uuid[at]));
    text.append(at == 0 || at == 4 || at == 6 || at == 8 || at == 10 ? "-" : "") += digits.data();
  }
  return text;
}

}  // namespace

struct MemoryInfo {
  unsigned long long total, free, used;
};

struct MemoryInfoV2 {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

struct ProcessInfo {
  unsigned pid;
  unsigned long long bytes;
};

// NOLINTBEGIN(readability-identifier-naming): the names are NVML's.
NVML nvmlInitWithFlags(unsigned /*flags*/) {
  ++users;
  return success;
}

NVML nvmlInit_v2() { return nvmlInitWithFlags(0); }

NVML nvmlShutdown() {
  if (users == 0) return uninitialised;
  --users;
  return success;
}

NVML nvmlDeviceGetHandleByIndex_v2(int index, Handle* handle) {
  return find_card(handle, [&](const CardState& card) { return card.index == index; });
}

NVML nvmlDeviceGetHandleByUUID(const char* uuid, Handle* handle) {
  return find_card(handle, [&](const CardState& card) { return uuid_of(card) == uuid; });
}

NVML nvmlDeviceGetUUID(Handle handle, char* uuid, unsigned size) {
  return with_card(handle, uuid, [&](const CardState& card) {
    const int length = std::snprintf(uuid, size, "%s", uuid_of(card).c_str());
    return static_cast<unsigned>(length) < size ? success : insufficient_size;
  });
}

NVML nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryInfoV2* memory) {
  return with_card(handle, memory, [&](const CardState& card) {
    if (memory->version != (sizeof *memory | 2U << 24)) return wrong_version;
    *memory = {memory->version, card.capacity + reserved, reserved, card.free,
               card.capacity - card.free};
    return success;
  });
}

NVML nvmlDeviceGetMemoryInfo(Handle handle, MemoryInfo* memory) {
  return with_card(handle, memory, [&](const CardState& card) {
    *memory = {card.capacity + reserved, card.free, card.capacity + reserved - card.free};
    return success;
  });
}

NVML nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned* count, ProcessInfo* list) {
  return with_card(handle, count, [&](const CardState& card) {
    const unsigned room = *count;
    *count = card.plain_bytes_by_pid.size();
    if (*count > room) return insufficient_size;
    std::ranges::transform(card.plain_bytes_by_pid, list, [](const auto& entry) {
      return ProcessInfo{static_cast<unsigned>(entry.first), entry.second};
    });
    return success;
  });
}
// NOLINTEND(readability-identifier-naming)
