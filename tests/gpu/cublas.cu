// Matrix products of small whole numbers, which are exact in whatever order they are summed.
#include <cublas_v2.h>

#include "tests/gpu/common.h"

int main() {
  cublasHandle_t handle = nullptr;
  CHECK(cublasCreate(&handle));
  for (const int side : {33, 512, 2048}) {
    std::vector<float> values(static_cast<size_t>(side) * side);
    for (size_t at = 0; at < values.size(); ++at) values[at] = static_cast<float>(at * at % 7);
    float* factor = upload(values);
    auto* product = allocate<float>(values.size());
    const float one = 1;
    const float zero = 0;
    CHECK(cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_T, side, side, side, &one, factor, side,
                      factor, side, &zero, product, side));
    values = download(product, values.size());
    print_checksum("product", {values.begin(), values.end()});
    CHECK(cudaFree(factor));
    CHECK(cudaFree(product));
  }
  CHECK(cublasDestroy(handle));
}
