// Replays a log of RMM's from stdin, and checks that no two live blocks overlap. Prints figures as
// JSON. Needs the simulator.
#include <cstdint>
#include <iostream>
#include <map>
#include <sstream>
#include <string>

#include "tests/clients/thin_runtime.h"

namespace {

class Replay {
 public:
  bool allocate(const std::string& name, size_t size) {
    CUdeviceptr base = 0;
    cuda_.check(cuda_.malloc(&base, size));
    const auto above = ends_.lower_bound(base);
    if (above != ends_.end() && above->first < base + size) return false;
    if (above != ends_.begin() && std::prev(above)->second > base) return false;
    if (base % (size > (1U << 20) ? 65536 : 512) != 0) return false;
    ends_[base] = base + size;
    bases_[name] = base;
    ++requests_;
    peak_live_ = std::max(peak_live_, live_ += size);
    return true;
  }

  void free(const std::string& name) {
    const CUdeviceptr base = bases_.at(name);
    cuda_.check(cuda_.free(base));
    live_ -= ends_.at(base) - base;
    ends_.erase(base);
  }

  void print() const {
    auto* const figure = cuda_.exported<std::uint64_t(const char*, int)>("simcuda_figure");
    std::cout << R"({"requests": )" << requests_ << R"(, "peak_live": )" << peak_live_
              << R"(, "driver_allocs": )" << figure("cuMemAlloc_v2", 0) << R"(, "peak_held": )"
              << figure("peak", 0) << "}\n";
  }

 private:
  ThinRuntime cuda_;
  std::map<std::string, CUdeviceptr> bases_;
  std::map<CUdeviceptr, CUdeviceptr> ends_;
  size_t requests_ = 0;
  size_t live_ = 0;
  size_t peak_live_ = 0;
};

}  // namespace

int main() {
  Replay replay;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream row(line);
    std::string skipped;
    std::string action;
    std::string pointer;
    std::string size;
    for (std::string* field : {&skipped, &skipped, &action, &pointer, &size}) {
      std::getline(row, *field, ',');
    }
    if (action == "free") replay.free(pointer);
    if (action == "allocate" && !replay.allocate(pointer, std::stoull(size))) {
      std::cerr << "overlapping or misaligned block at: " << line << '\n';
      return 1;
    }
  }
  replay.print();
}
