// An allocator in the benchmark, and the one loop that replays a trace through each.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

/// A slot holds one live block at a time.
struct Step {
  std::uint64_t slot;
  std::uint64_t bytes;  ///< 0 frees the slot's block.
};

struct Slot {
  void* pointer = nullptr;
  size_t bytes = 0;
};

class Contender {
 public:
  virtual ~Contender() = default;

  /// Throws, or ends the program, if a request fails. Several threads may call it at once.
  virtual void replay(std::span<const Step> steps, std::vector<Slot>& slots) = 0;
};

/// A template, so that the loop costs an allocator no call of its own.
template <class Allocator>
class Replayer final : public Contender {
 public:
  void replay(std::span<const Step> steps, std::vector<Slot>& slots) override {
    for (const Step& step : steps) {
      Slot& slot = slots[step.slot];
      if (step.bytes != 0) {
        slot = {allocator_.allocate(step.bytes), step.bytes};
      } else {
        allocator_.free(slot.pointer, slot.bytes);
      }
    }
  }

 private:
  Allocator allocator_;
};

std::unique_ptr<Contender> rmm_pool();
std::unique_ptr<Contender> rmm_logging_to_stdout();
std::unique_ptr<Contender> cub_cache();
