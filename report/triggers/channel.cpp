#include "report/triggers/channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstring>

#include "report/base/files.h"
#include "report/base/log.h"
#include "report/base/report_thread.h"

namespace spillway {
namespace {

constexpr char write_a_file = 'f';
constexpr char send_the_text = 't';
constexpr char set_the_limit = 'l';
constexpr char start_a_search = 'h';
constexpr char ask_about_the_search = 's';

constinit OwnDescriptor listener;

/// The socket is in the abstract namespace, so no file is left behind, however the process ends.
/// Its name contains its own inode number. Unlike a pid, that number is unique across containers,
/// and a client can find it in /proc/PID/fd.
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

/// Reads a size and its newline. It returns nothing if the client has gone, as it does when it
/// finds this process stopped, and has then told the user that nothing was changed.
std::optional<std::string> read_size(int connection) {
  constexpr size_t longest = 64;
  std::string size;
  for (char letter = 0; size.size() <= longest && read(connection, &letter, 1) == 1;
       size += letter) {
    if (letter != '\n') continue;
    pollfd client{connection, 0, 0};
    return poll(&client, 1, 0) == 0 ? std::optional(size) : std::nullopt;
  }
  return std::nullopt;
}

void answer(int connection, Reporter& reporter, RequestHandlers handlers) {
  if (!is_same_user(connection)) return;
  // A slow client delays the report thread's other tasks, so the timeouts are short.
  for (const auto& [option, seconds] : {std::pair(SO_RCVTIMEO, 1), std::pair(SO_SNDTIMEO, 2)}) {
    const timeval timeout{.tv_sec = seconds};
    setsockopt(connection, SOL_SOCKET, option, &timeout, sizeof timeout);
  }
  char request = 0;
  if (read(connection, &request, 1) != 1) return;
  try {
    if (request == write_a_file) write_all(connection, reporter.write(Reason::api));
    if (request == send_the_text) write_all(connection, to_json(reporter.snapshot(Reason::api)));
    if (request == start_a_search || request == ask_about_the_search) {
      write_all(connection, handlers.search_for_holders(request == start_a_search));
    }
    if (request != set_the_limit) return;
    if (const auto size = read_size(connection))
      write_all(connection, handlers.change_limit(*size));
  } catch (const std::bad_alloc&) {
    // The client gets no answer, and tells the user so.
  }
}

/// The report thread's task. It calls `accept` only once a client is waiting, because a blocked
/// `accept` reserves the lowest free descriptor number, which the program may expect to get.
report_thread::Wait answer_next(bool has_client, Reporter& reporter, RequestHandlers handlers) {
  if (!listener.is_still_ours()) return {};
  if (!has_client) return {listener.get(), POLLIN};
  const FileDescriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  // Descriptors may have run out. Skip the socket in the next `poll`, so that the thread doesn't
  // spin.
  if (!connection.is_open()) return {};
  answer(connection.get(), reporter, handlers);
  // `close` alone wouldn't end the connection if the program had forked and a child had a copy.
  shutdown(connection.get(), SHUT_RDWR);
  return {listener.get(), POLLIN};
}

}  // namespace

void report_on_request(Reporter& reporter, RequestHandlers handlers) {
  if (!start_listening()) {
    log(LogLevel::info, "`spillway snapshot` can't reach this process: %s", std::strerror(errno));
  } else if (!report_thread::add(
                 [&reporter, handlers](bool is_ready) {
                   return answer_next(is_ready, reporter, handlers);
                 },
                 "`spillway snapshot` will get no report")) {
    listener.close();
  }
}

void stop_reporting_on_request() noexcept { listener.close(); }

}  // namespace spillway
