// Blocks that lie side by side are each changed by a kernel of another process.
#include <sys/wait.h>
#include <unistd.h>

#include "tests/gpu/common.h"

namespace {

constexpr std::array<size_t, 5> counts{250, 250, 800'000, 800'000, 20'000'000};
using Handles = std::array<cudaIpcMemHandle_t, counts.size()>;

int change_the_parents_blocks(int from_parent) {
  Handles handles{};
  CHECK(read(from_parent, &handles, sizeof handles) != sizeof handles);
  for (size_t at = 0; at < counts.size(); ++at) {
    void* block = nullptr;
    CHECK(cudaIpcOpenMemHandle(&block, handles[at], cudaIpcMemLazyEnablePeerAccess));
    launch_stir(static_cast<unsigned*>(block), counts[at], 100 + at);
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaIpcCloseMemHandle(block));
  }
  return 0;
}

}  // namespace

int main() {
  std::array<int, 2> ends{};
  CHECK(pipe(ends.data()));
  const pid_t child = fork();  // Before CUDA starts.
  close(ends[child == 0 ? 1 : 0]);
  if (child == 0) return change_the_parents_blocks(ends[0]);

  std::array<unsigned*, counts.size()> blocks{};
  Handles handles{};
  for (size_t at = 0; at < counts.size(); ++at) {
    blocks[at] = make_block(counts[at], at);
    CHECK(cudaIpcGetMemHandle(&handles[at], blocks[at]));
  }
  CHECK(cudaDeviceSynchronize());
  CHECK(write(ends[1], &handles, sizeof handles) != sizeof handles);
  int status = 1;
  waitpid(child, &status, 0);
  CHECK(status);
  for (size_t at = 0; at < counts.size(); ++at) {
    print_checksum("block", download(blocks[at], counts[at]));
  }
}
