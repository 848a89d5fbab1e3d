// Thrust allocates and frees its temporary storage in every call.
#include <thrust/device_vector.h>
#include <thrust/sort.h>

#include "tests/gpu/common.h"

int main() {  // NOLINT(bugprone-exception-escape)
  for (const size_t count : {1000, 300'000, 8'000'000, 300'000}) {
    unsigned* values = make_block(count, 3);
    const thrust::device_ptr<unsigned> first(values);
    thrust::device_vector<unsigned> sorted(first, first + static_cast<std::ptrdiff_t>(count));
    thrust::sort(sorted.begin(), sorted.end());
    print_checksum("sorted", download(sorted.data().get(), count));
    CHECK(cudaFree(values));
  }
}
