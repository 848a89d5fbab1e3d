// The simulated machine: its devices and contexts. README.md lists the variables that shape it.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tests/sim/api.h"
#include "tests/sim/card.h"

namespace sim {

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

class Pool;

struct Device {
  CUmemoryPool pool_handle() { return reinterpret_cast<CUmemoryPool>(this); }

  /// Gives back memory that `charge` has taken.
  void refund(size_t bytes) {
    used -= bytes;
    card.release(bytes);
  }

  size_t capacity = 0;
  int index = 0;  ///< Among the machine's cards, whatever CUDA_VISIBLE_DEVICES says.
  CUuuid uuid{};
  Card card;
  size_t used = 0;  ///< By this process's plain allocations and modules.
  size_t peak = 0;
  std::uint64_t faults = 0;
  size_t link_bytes = 0;        ///< Of managed and pageable memory, accessed on the host.
  size_t largest_prefetch = 0;  ///< The driver holds the process's mmap lock for a whole one.
  Pool* pool = nullptr;         ///< The default one, once it is modelled.
  CUmemoryPool current_pool = nullptr;  ///< Null for the default one.
  size_t graph_bytes = 0;  ///< The part of `used` that is kept for graphs' allocations.
};

struct Context {
  CUdevice device = 0;
  bool primary = false;
  bool active = false;
  int references = 0;
  unsigned flags = 0;
  size_t module_bytes = 0;
  std::set<Context*> reachable;  ///< The contexts whose memory this one's work may touch.
  Context* parent = nullptr;     ///< For a green context, the primary one.

  /// The context whose memory this one uses.
  Context& owner() { return parent != nullptr ? *parent : *this; }
  bool is_part_of(const Context& other) const { return this == &other || parent == &other; }

  CUcontext handle() { return reinterpret_cast<CUcontext>(this); }
};

struct CallRecord {
  std::uint64_t count = 0;
  std::uint64_t first_to_fail = 1;
  std::uint64_t last_to_fail = 0;
  CUresult fault = CUDA_SUCCESS;
  std::chrono::milliseconds delay{0};
};

struct Machine {
  Machine();

  bool has(std::string_view feature) const;
  int pool_handle_types() const;
  Device& device(CUdevice ordinal);

  /// Requires a live context.
  Context& context(CUcontext handle);

  bool initialised = false;
  CUresult out_of_service = CUDA_SUCCESS;  ///< In a forked child, or after the teardown.
  std::string features;
  std::vector<Device> devices;
  std::deque<Context> contexts;  ///< The primary ones come first. Ended ones are used again.
  std::map<std::string_view, CallRecord> calls;
  CallRecord any_call;
  void (*while_ending)() = nullptr;  ///< As a profiler's callback, from inside a context's end.
};

/// True only in the build that stands for a driver of CUDA 11.8.
bool is_cuda_11();

/// Never destroyed, so that it still answers late destructors.
Machine& machine();

std::vector<CUcontext>& context_stack();
Context& current_context();

}  // namespace sim
