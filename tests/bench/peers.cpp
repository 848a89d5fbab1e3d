// RMM's and CUB's allocators, on the default stream.
#include <rmm/detail/export.hpp>

#if defined(__clang__) && __clang_major__ < 15  // It can't parse the attribute where RMM puts it.
#undef RMM_EXPORT
#define RMM_EXPORT
#endif

#include <cub/util_allocator.cuh>
#include <iostream>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/logging_resource_adaptor.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <stdexcept>

#include "tests/bench/contender.h"

namespace {

using Upstream = rmm::mr::cuda_memory_resource;

/// `Resource` is made from its upstream and the result of `argument`.
template <class Resource, auto argument>
struct Rmm {
  void* allocate(size_t bytes) { return resource.allocate(rmm::cuda_stream_default, bytes); }
  void free(void* pointer, size_t bytes) {
    resource.deallocate(rmm::cuda_stream_default, pointer, bytes);
  }

  Upstream upstream;
  Resource resource{&upstream, argument()};
};

size_t no_initial_size() { return 0; }
std::ostream& standard_output() { return std::cout; }

struct Cub {
  static void check(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error("CUB's allocator failed");
  }

  void* allocate(size_t bytes) {
    void* pointer = nullptr;
    check(cache.DeviceAllocate(&pointer, bytes));
    return pointer;
  }
  void free(void* pointer, size_t /*bytes*/) { check(cache.DeviceFree(pointer)); }

  cub::CachingDeviceAllocator cache{/*bin_growth=*/2U, /*min_bin=*/9U};  // from 512 bytes up
};

}  // namespace

std::unique_ptr<Contender> rmm_pool() {
  return std::make_unique<
      Replayer<Rmm<rmm::mr::pool_memory_resource<Upstream>, no_initial_size>>>();
}

std::unique_ptr<Contender> rmm_logging_to_stdout() {
  using Logger = rmm::mr::logging_resource_adaptor<Upstream>;
  return std::make_unique<Replayer<Rmm<Logger, standard_output>>>();
}

std::unique_ptr<Contender> cub_cache() { return std::make_unique<Replayer<Cub>>(); }
