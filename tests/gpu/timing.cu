// Prints, as JSON, the microseconds that an allocate and free take on an idle device. Each figure
// is the median of 9 batches, after one to warm up.
#include <algorithm>
#include <chrono>

#include "tests/gpu/common.h"

namespace {

template <class Call>
double microseconds_for(Call call) {
  constexpr int calls_in_batch = 100;
  std::array<double, 10> batches{};
  for (double& batch : batches) {
    const auto start = std::chrono::steady_clock::now();
    for (int made = 0; made < calls_in_batch; ++made) call();
    CHECK(cudaDeviceSynchronize());
    batch =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(batches.begin() + 1, batches.end());
  return batches[5] / calls_in_batch;
}

}  // namespace

int main() {
  cudaStream_t stream = nullptr;
  cudaMemPool_t pool = nullptr;
  unsigned long long keep_everything = ~0ULL;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
  CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_everything));

  std::printf("{\"idle synchronise\": %g",
              microseconds_for([] { CHECK(cudaDeviceSynchronize()); }));
  for (const size_t bytes : {1 << 10, 4 << 20, 64 << 20}) {
    const double plain = microseconds_for([&] { CHECK(cudaFree(allocate<char>(bytes))); });
    const double ordered = microseconds_for([&] {
      void* pointer = nullptr;
      CHECK(cudaMallocAsync(&pointer, bytes, stream));
      CHECK(cudaFreeAsync(pointer, stream));
    });
    std::printf(", \"%zu\": {\"cudaMalloc\": %g, \"cudaMallocAsync\": %g}", bytes, plain, ordered);
  }
  std::puts("}");
}
