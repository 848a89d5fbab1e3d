#include "report/channel.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstring>

#include "report/files.h"
#include "report/thread.h"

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
  listener = OwnDescriptor(fcntl(opened.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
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
  const timeval patience{.tv_sec = 5};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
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

void* answer_requests(void* reporter) {
  pthread_setname_np(pthread_self(), "spillway-listen");
  // To wait in `accept` would reserve a descriptor's number, which the program may want.
  for (pollfd waiting{listener.get(), POLLIN}; poll(&waiting, 1, -1), listener.is_still_ours();) {
    const FileDescriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (connection.is_open()) {
      answer(connection.get(), *static_cast<Reporter*>(reporter));
      shutdown(connection.get(), SHUT_RDWR);  // Closing wouldn't end it, had the program forked.
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));  // Descriptors may have run out.
    }
  }
  return nullptr;
}

}  // namespace

void report_on_request(Reporter& reporter) {
  if (!start_listening()) {
    log(LogLevel::info, "`spillway snapshot` can't reach this process: %s", std::strerror(errno));
  } else if (!start_thread_or_warn(answer_requests, &reporter,
                                   "no reports for `spillway snapshot`")) {
    stop_reporting_on_request();
  }
}

void stop_reporting_on_request() noexcept {
  if (listener.is_still_ours()) close(listener.get());
}

}  // namespace spillway
