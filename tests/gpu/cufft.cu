// Transforms whole numbers there and back. Each plan allocates a work area of its own.
#include <cufft.h>

#include <cmath>

#include "tests/gpu/common.h"

int main() {
  for (const int length : {1000, 1 << 18, 3'000'000}) {
    std::vector<cufftComplex> values(length);
    for (int at = 0; at < length; ++at) values[at].x = static_cast<float>(at % 11);
    cufftComplex* signal = upload(values);
    cufftHandle plan = 0;
    CHECK(cufftPlan1d(&plan, length, CUFFT_C2C, 1));
    CHECK(cufftExecC2C(plan, signal, signal, CUFFT_FORWARD));
    CHECK(cufftExecC2C(plan, signal, signal, CUFFT_INVERSE));

    std::vector<unsigned> rounded;
    for (const cufftComplex& value : download(signal, values.size())) {
      rounded.push_back(std::lround(value.x / static_cast<float>(length)));
    }
    print_checksum("signal", rounded);
    CHECK(cufftDestroy(plan));
    CHECK(cudaFree(signal));
  }
}
