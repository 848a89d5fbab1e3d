// Kernels in two streams on blocks of every size, with frees that the kernels' order depends on.
#include "tests/gpu/common.h"

int main() {
  constexpr std::array<size_t, 6> counts{1, 250, 70'000, 800'000, 5'000'000, 20'000'000};
  std::array<cudaStream_t, 2> streams{};
  for (cudaStream_t& stream : streams)
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

  for (unsigned round = 0; round < 3; ++round) {
    std::vector<unsigned*> kept;
    for (const size_t count : counts) {
      // Only the free's own wait keeps these kernels off the block that takes this one's place.
      unsigned* scratch = make_block(count, 1, streams[0]);
      for (unsigned pass = 0; pass < 5; ++pass) launch_stir(scratch, count, pass, streams[0]);
      CHECK(cudaFree(scratch));
      kept.push_back(make_block(count, round, streams[1]));
    }
    CHECK(cudaDeviceSynchronize());
    for (size_t at = 0; at < counts.size(); ++at) {
      cudaPointerAttributes attributes{};
      CHECK(cudaPointerGetAttributes(&attributes, kept[at]));
      std::printf("on device %d: %d\n", attributes.device, attributes.devicePointer == kept[at]);
      print_checksum("block", download(kept[at], counts[at]));
      CHECK(round == 1 ? cudaFreeAsync(kept[at], streams[0]) : cudaFree(kept[at]));
    }
  }

  CHECK(cudaDeviceReset());
  print_checksum("after a reset", download(make_block(1000, 7), 1000));
}
