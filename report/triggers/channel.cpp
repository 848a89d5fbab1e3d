#include "report/triggers/channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstring>

#include "report/base/background_thread.h"
#include "report/base/files.h"
#include "report/base/log.h"

namespace spillway {
namespace {

constexpr char write_a_file = 'f';
constexpr char send_the_text = 't';

constinit OwnDescriptor listener;

/// The name is abstract, so that no file is left however the process ends. It is made of the
/// socket's inode, which is unique across containers, and which /proc/PID/fd shows.
bool start_listening() {
  const FileDescriptor opened(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  struct stat status {};
  if (!opened.is_open() || fstat(opened.get(), &status) != 0) return false;
  const std::string name = "spillway-" + std::to_string(status.st_ino);
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, name.size());
  if (bind(opened.get(), reinterpret_cast<sockaddr*>(&address), length) != 0 ||
      listen(opened.get(), 16) != 0) {
    return false;
  }
  listener = OwnDescriptor::copy_of(opened);
  return listener.get() >= 0;
}

bool is_same_user(int connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

void answer(int connection, Reporter& reporter) {
  if (!is_same_user(connection)) return;
  // A slow client holds up the background thread, so its time is short.
  for (const auto& [option, seconds] : {std::pair(SO_RCVTIMEO, 1), std::pair(SO_SNDTIMEO, 2)}) {
    const timeval patience{.tv_sec = seconds};
    setsockopt(connection, SOL_SOCKET, option, &patience, sizeof patience);
  }
  char request = 0;
  if (read(connection, &request, 1) != 1) return;
  try {
    if (request == write_a_file) write_all(connection, reporter.write(Reason::api));
    if (request == send_the_text) write_all(connection, to_json(reporter.snapshot(Reason::api)));
  } catch (const std::bad_alloc&) {
    // The command says that it got no report.
  }
}

/// To wait in `accept` would reserve a descriptor's number, which the program may want.
background::Wait answer_next(bool has_caller, Reporter& reporter) {
  if (!listener.is_still_ours()) return {};
  if (!has_caller) return {listener.get(), POLLIN};
  const FileDescriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!connection.is_open()) return {};  // Descriptors may have run out, so it tries again later.
  answer(connection.get(), reporter);
  shutdown(connection.get(), SHUT_RDWR);  // Closing wouldn't end it, had the program forked.
  return {listener.get(), POLLIN};
}

}  // namespace

void report_on_request(Reporter& reporter) {
  if (!start_listening()) {
    log(LogLevel::info, "`spillway snapshot` can't reach this process: %s", std::strerror(errno));
  } else if (!background::add([&](bool is_ready) { return answer_next(is_ready, reporter); },
                              "no reports for `spillway snapshot`")) {
    listener.close();
  }
}

void stop_reporting_on_request() noexcept { listener.close(); }

}  // namespace spillway
