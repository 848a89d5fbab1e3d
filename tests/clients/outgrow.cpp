// The demo: a program that needs more memory than its device has. It knows nothing of Spillway.
// With the argument "probe" it only says whether there is a device.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "tests/clients/thin_runtime.h"

int main(int argc, char** /*argv*/) {
  constexpr size_t MiB = size_t{1} << 20;
  const ThinRuntime cuda;
  if (argc > 1) return 0;
  auto* const set = cuda.find<decltype(cuMemsetD32_v2)>("cuMemsetD32");
  auto* const read = cuda.find<decltype(cuMemcpyDtoH_v2)>("cuMemcpyDtoH");

  size_t device_bytes = 0;
  cuda.check(cuda.find<decltype(cuDeviceTotalMem_v2)>("cuDeviceTotalMem")(&device_bytes, 0));
  const size_t block_bytes = std::max(device_bytes / (256 * MiB), size_t{8}) * MiB;
  const size_t blocks = (device_bytes + 128 * MiB) / block_bytes + 1;
  std::printf("The device has %zu MiB, and this program needs %zu MiB.\n", device_bytes / MiB,
              blocks * block_bytes / MiB);
  std::fflush(stdout);

  std::vector<CUdeviceptr> data(blocks);
  for (unsigned block = 0; block < blocks; ++block) {
    for (size_t step = 1; step <= 100; ++step) {
      CUdeviceptr scratch = 0;
      cuda.check(cuda.malloc(&scratch, step * 4096));
      cuda.check(cuda.free(scratch));
    }
    cuda.check(cuda.malloc(&data[block], block_bytes));
    cuda.check(set(data[block], block + 1, block_bytes / 4));
  }

  std::vector<std::uint32_t> words(block_bytes / 4);
  for (unsigned block = 0; block < blocks; ++block) {
    cuda.check(read(words.data(), data[block], block_bytes));
    if (std::ranges::any_of(words, [&](std::uint32_t word) { return word != block + 1; })) {
      std::printf("Block %u is corrupt.\n", block);
      return 1;
    }
    cuda.check(cuda.free(data[block]));
  }
  std::puts("Finished, and every byte read back as it was written.");
}
