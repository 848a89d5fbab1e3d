// Thrust allocates and frees its temporary storage in every call.
#include <thrust/execution_policy.h>
#include <thrust/scan.h>
#include <thrust/sort.h>

#include "tests/gpu/common.h"

int main() {  // NOLINT(bugprone-exception-escape)
  for (const size_t count : {1000, 300'000, 8'000'000, 300'000}) {
    unsigned* values = make_block(count, 3);
    thrust::sort(thrust::device, values, values + count);
    thrust::inclusive_scan(thrust::device, values, values + count, values);
    print_checksum("sums", download(values, count));
    CHECK(cudaFree(values));
  }
}
