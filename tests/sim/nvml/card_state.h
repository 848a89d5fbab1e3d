// What the simulated driver tells the simulated NVML about a card.
#pragma once

#include <array>
#include <cstddef>
#include <map>

struct CardState {
  int index = 0;
  std::array<char, 16> uuid{};
  size_t capacity = 0;
  size_t free = 0;
  std::map<int, size_t> plain_bytes_by_pid;
};

/// Returns false if there is no such device. It works before `cuInit`.
extern "C" [[gnu::visibility("default")]] bool simcuda_card_state(int ordinal, CardState& state);
