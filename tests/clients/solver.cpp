// A program whose call sites the tests know by name and by line. Its arguments name the case.
//
//   solver leak STEPS   solves, and forgets a block at every eighth step. With 0 steps it takes
//                       their number from each line of stdin, and stops in the middle of a step.
//   solver tree DEPTH   allocates from 2^DEPTH different stacks
//   solver plugins PATH...   allocates from each library in turn, and unloads it
#include <iostream>
#include <string>
#include <vector>

#include "tests/clients/thin_runtime.h"

namespace {

constexpr size_t MiB = 1 << 20;
const ThinRuntime cuda;

[[gnu::always_inline]] inline CUdeviceptr device_array(size_t bytes) {
  CUdeviceptr pointer = 0;
  cuda.check(cuda.malloc(&pointer, bytes));  // site: device_array
  return pointer;
}

[[gnu::noinline]] CUdeviceptr load_mesh(size_t bytes) {
  return device_array(bytes);  // site: load_mesh
}

[[gnu::noinline]] CUdeviceptr assemble_matrix(unsigned step) {
  return device_array((20 + step % 7) * MiB);  // site: assemble_matrix
}

[[gnu::noinline]] CUdeviceptr precondition(unsigned step) {
  return device_array((3 + step % 5) * MiB);  // site: precondition
}

[[gnu::noinline]] void record_residual() {
  device_array(MiB / 4);  // site: record_residual
}

/// Says that it has got here, and waits to be told how many steps to make next.
unsigned steps_from_stdin() {
  unsigned steps = 0;
  std::cout << "waiting\n" << std::flush;
  std::cin >> steps;
  return steps;
}

/// Its pauses come by turns when the busy sites hold nothing and when they hold the most.
[[gnu::noinline]] void solve(unsigned steps) {
  const bool pauses = steps == 0;
  unsigned turn = 0;
  if (pauses) steps = steps_from_stdin();
  for (unsigned step = 1; steps > 0; ++step) {
    if (step % 8 == 0) record_residual();  // site: solve
    const CUdeviceptr matrix = assemble_matrix(step);
    const CUdeviceptr factors = precondition(step);
    const bool pausing = --steps == 0 && pauses;
    if (pausing && turn % 2 == 1) steps = steps_from_stdin();
    cuda.check(cuda.free(matrix));
    cuda.check(cuda.free(factors));
    if (pausing && turn++ % 2 == 0) steps = steps_from_stdin();
  }
}

volatile int turns =
    0;  ///< It keeps the compiler from merging the two calls, or making one a jump.

[[gnu::noinline]] void descend(int depth) {
  if (depth == 0) {
    device_array(1);
    return;
  }
  descend(depth - 1);
  turns = 1;
  descend(depth - 1);
  turns = 2;
}

void call_plugin(const std::string& path) {
  void* plugin = dlopen(path.c_str(), RTLD_NOW);
  void* function = plugin != nullptr ? dlsym(plugin, "call_from_here") : nullptr;
  if (function == nullptr) std::abort();
  CUdeviceptr pointer = 0;
  using Call = int(decltype(cuda.malloc), CUdeviceptr*, size_t, void*);
  cuda.check(static_cast<CUresult>(
      reinterpret_cast<Call*>(function)(cuda.malloc, &pointer, 1000, nullptr)));
  std::cout << function << '\n';
  dlclose(plugin);
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  if (arguments.at(0) == "leak") {
    const CUdeviceptr mesh = load_mesh(96 * MiB);
    solve(std::stoul(arguments.at(1)));
    cuda.check(cuda.free(mesh));
  } else if (arguments[0] == "tree") {
    descend(std::stoi(arguments.at(1)));
  } else {
    for (size_t at = 1; at < arguments.size(); ++at) call_plugin(arguments[at]);
  }
} catch (const std::exception& error) {
  std::cerr << "solver: " << error.what() << '\n';
  return 1;
}
