// Native jobs whose need for memory has a known cause, for tests/verdicts. With `mended` each does
// the same work as its verdict advises.
//
// usage: known_causes JOB [mended]
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "tests/clients/thin_runtime.h"

namespace {

constexpr size_t MiB = 1 << 20;
const ThinRuntime cuda;

[[gnu::always_inline]] inline CUdeviceptr device_array(size_t bytes) {
  CUdeviceptr pointer = 0;
  cuda.check(cuda.malloc(&pointer, bytes));
  return pointer;
}

void release(CUdeviceptr pointer) { cuda.check(cuda.free(pointer)); }

void release_all(std::vector<CUdeviceptr>& pointers) {
  for (const CUdeviceptr each : pointers) release(each);
  pointers.clear();
}

[[gnu::noinline]] void work(int steps) {
  for (int step = 0; step < steps; ++step) release(device_array((6 + step % 3) * MiB));
}

[[gnu::noinline]] void forgotten_halo(bool is_mended) {
  const CUdeviceptr grid = device_array(80 * MiB);
  for (int step = 0; step < 150; ++step) {
    const CUdeviceptr halo = device_array(2 * MiB);  // site: forgotten_halo
    work(2);
    if (is_mended) release(halo);
  }
  release(grid);
}

[[gnu::noinline]] void frames_of_a_clip(bool is_mended) {
  const CUdeviceptr model = device_array(60 * MiB);
  for (int clip = 0; clip < 3; ++clip) {
    work(100);
    std::vector<CUdeviceptr> frames;
    for (int frame = 0; frame < 40; ++frame) {
      frames.push_back(device_array(8 * MiB));  // site: frames_of_a_clip
      work(1);
      if (is_mended) release_all(frames);
    }
    release_all(frames);
  }
  release(model);
}

[[gnu::noinline]] void many_layers(bool /*is_mended*/) {
  std::vector<CUdeviceptr> layers(48);
  for (CUdeviceptr& layer : layers) {
    const CUdeviceptr staging = device_array(MiB);
    layer = device_array(8 * MiB);  // site: many_layers
    release(staging);
  }
  work(200);
  release_all(layers);
}

[[gnu::noinline]] void one_large_grid(bool is_mended) {
  const CUdeviceptr coefficients = device_array(40 * MiB);
  const CUdeviceptr grid = device_array((is_mended ? 170 : 300) * MiB);  // site: one_large_grid
  work(10);
  release(grid);
  release(coefficients);
}

[[gnu::noinline]] void thinned_particles(bool /*is_mended*/) {
  std::vector<CUdeviceptr> cells(100);
  for (CUdeviceptr& cell : cells) cell = device_array(2 * MiB);
  std::vector<CUdeviceptr> kept;
  for (size_t at = 0; at < cells.size(); ++at) {
    at % 2 == 0 ? release(cells[at]) : kept.push_back(cells[at]);
  }
  release(device_array(100 * MiB));
  release_all(kept);
}

[[gnu::noinline]] void beside_a_neighbour(bool is_mended) {
  if (!is_mended) cuda.exported<void(int, size_t)>("simcuda_occupy")(0, 150);
  const CUdeviceptr grid = device_array(160 * MiB);
  work(50);
  release(grid);
}

}  // namespace

int main(int count, char** words) try {
  const std::map<std::string, void (*)(bool)> jobs{{"forgotten_halo", forgotten_halo},
                                                   {"frames_of_a_clip", frames_of_a_clip},
                                                   {"many_layers", many_layers},
                                                   {"one_large_grid", one_large_grid},
                                                   {"thinned_particles", thinned_particles},
                                                   {"beside_a_neighbour", beside_a_neighbour}};
  jobs.at(count > 1 ? words[1] : "")(count > 2);
} catch (const std::exception& error) {
  std::cerr << "known_causes: " << error.what() << '\n';
  return 1;
}
