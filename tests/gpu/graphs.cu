// Graphs that are captured while memory is allocated and freed, here and in another thread.
#include <thread>

#include "tests/gpu/common.h"

int main() {
  constexpr size_t count = 5'000'000;
  cudaStream_t stream = nullptr;
  CHECK(cudaStreamCreate(&stream));
  unsigned* values = make_block(count, 1);

  for (const cudaStreamCaptureMode mode :
       {cudaStreamCaptureModeRelaxed, cudaStreamCaptureModeThreadLocal}) {
    auto* older = allocate<unsigned>(100);
    unsigned* copy = nullptr;
    const auto churn = [&] {
      CHECK(cudaFree(older));
      CHECK(cudaFree(allocate<unsigned>(count)));
      copy = allocate<unsigned>(count);
    };
    CHECK(cudaStreamBeginCapture(stream, mode));
    launch_stir(values, count, 2, stream);
    if (mode == cudaStreamCaptureModeRelaxed) {
      churn();
    } else {
      std::thread(churn).join();
    }
    unsigned* in_graph = nullptr;
    CHECK(cudaMallocAsync(&in_graph, count * sizeof *values, stream));
    CHECK(cudaMemsetAsync(in_graph, 1, count * sizeof *values, stream));
    CHECK(cudaMemcpyAsync(copy, values, count * sizeof *values, cudaMemcpyDeviceToDevice, stream));
    CHECK(cudaFreeAsync(in_graph, stream));
    cudaGraph_t graph = nullptr;
    CHECK(cudaStreamEndCapture(stream, &graph));

    cudaGraphExec_t instance = nullptr;
    CHECK(cudaGraphInstantiate(&instance, graph, 0));
    for (int launch = 0; launch < 3; ++launch) CHECK(cudaGraphLaunch(instance, stream));
    print_checksum("copy", download(copy, count));
    CHECK(cudaGraphExecDestroy(instance));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaFree(copy));
  }
}
