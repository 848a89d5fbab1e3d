// A server that handles requests until it is ended. With `leak` it keeps a block of each request,
// and takes no note of SIGTERM. With `tidy` it frees all that it has, and exits. Both fall idle
// after 100 requests, where `busy` leaks and goes on with ten a second.
//
// usage: server leak|tidy|busy MEBIBYTES
#include <unistd.h>

#include <csignal>
#include <string>
#include <vector>

#include "tests/clients/thin_runtime.h"

namespace {

constexpr size_t MiB = 1 << 20;
volatile std::sig_atomic_t is_ending = 0;

[[gnu::noinline]] void handle_request(const ThinRuntime& cuda, bool leaks) {
  CUdeviceptr reply = 0;
  cuda.check(cuda.malloc(&reply, MiB));  // site: handle_request
  if (!leaks) cuda.check(cuda.free(reply));
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  const bool leaks = arguments.at(0) != "tidy";
  if (!leaks) std::signal(SIGTERM, [](int) { is_ending = 1; });
  const ThinRuntime cuda;
  CUdeviceptr model = 0;
  cuda.check(cuda.malloc(&model, std::stoul(arguments.at(1)) * MiB));
  for (int request = 0; request < 100; ++request) handle_request(cuda, leaks);
  std::puts("ready");
  std::fflush(stdout);
  while (is_ending == 0) {
    usleep(100'000);
    if (arguments[0] == "busy") handle_request(cuda, leaks);
  }
  cuda.check(cuda.free(model));
} catch (const std::exception& error) {
  std::fprintf(stderr, "server: %s\n", error.what());
  return 1;
}
