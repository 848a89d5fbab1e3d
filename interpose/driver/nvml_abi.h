// The part of NVML, NVIDIA's management library, that Spillway uses. The layouts are those of
// nvml.h in CUDA 13.
#pragma once

#include <array>
#include <cstdint>

namespace spillway::nvml {

using Result = int;
using Device = void*;

inline constexpr Result success = 0;

/// `nvmlMemory_t`. `used` includes what the driver reserves for itself.
struct Memory {
  std::uint64_t total, free, used;
};

/// `nvmlMemory_v2_t`, from driver 510 on.
struct MemoryV2 {
  std::uint32_t version = sizeof(MemoryV2) | 2U << 24;
  std::uint64_t total = 0, reserved = 0, free = 0, used = 0;
};

/// `nvmlProcessInfo_v1_t`, which `nvmlDeviceGetComputeRunningProcesses` fills in.
struct Process {
  std::uint32_t pid;
  std::uint64_t bytes;  ///< All bits are set if NVML doesn't know.
};

using Uuid = std::array<char, 96>;

}  // namespace spillway::nvml
