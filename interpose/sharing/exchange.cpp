#include "interpose/sharing/exchange.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstring>

#include "report/base/fork_guard.h"

namespace spillway {
namespace {

using namespace std::chrono_literals;

constexpr auto between_sendings = 250ms;
constexpr auto time_until_silent = 1s;
constexpr auto longest_wait_for_first_figures = 300ms;

/// One datagram. A release that changes it must change the version in the sockets' names too.
struct Message {
  std::uint64_t slot, held, fixed, wanted, leftovers, unshared, is_busy, is_waiting;
};

struct SocketAddress {
  SocketAddress(const std::string& name, size_t slot) {
    const std::string whole = name + std::to_string(slot);
    length = offsetof(sockaddr_un, sun_path) + 1 +
             whole.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t length = 0;
};

int new_socket() { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }

enum class Received : std::uint8_t { nothing, unusable, message };

/// The kernel says who has sent each datagram, and only this user's count. There is room for that
/// alone beside the datagram, so the kernel discards any descriptors that come with it.
Received receive_one(int socket, Message& message, int& pid) {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control{};
  iovec buffer{&message, sizeof message};
  msghdr header{.msg_iov = &buffer,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
  const ssize_t length = recvmsg(socket, &header, MSG_TRUNC);
  if (length < 0) return Received::nothing;
  const cmsghdr* first = CMSG_FIRSTHDR(&header);
  if (length != sizeof message || first == nullptr || first->cmsg_type != SCM_CREDENTIALS) {
    return Received::unusable;
  }
  ucred sender{};
  std::memcpy(&sender, CMSG_DATA(first), sizeof sender);
  pid = sender.pid;
  return sender.uid == getuid() ? Received::message : Received::unusable;
}

}  // namespace

Exchange::Exchange(const std::string& uuid, size_t device_bytes,
                   std::function<ShareFigures()> own_figures, Alarm& alarm)
    : name_("spillway-share-1-" + std::to_string(getuid()) + '-' + uuid + '-'),
      device_bytes_(device_bytes),
      own_figures_(std::move(own_figures)),
      alarm_(alarm) {}

std::string Exchange::join() {
  {
    const ForkGuard no_fork;
    const FileDescriptor opened(new_socket());
    const int on = 1;
    if (!opened.is_open() ||
        setsockopt(opened.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0) {
      return "Spillway can't open a socket";
    }
    for (;; ++own_slot_) {
      if (own_slot_ == slots) return std::to_string(slots) + " processes already share the device";
      const SocketAddress own(name_, own_slot_);
      if (bind(opened.get(), own.get(), own.length) == 0) break;
      if (errno != EADDRINUSE) return std::strerror(errno);
    }
    socket_ = OwnDescriptor::copy_of(opened);
    if (socket_.get() < 0) return std::strerror(errno);
  }
  {
    const LockGuard locked(mutex_);
    may_be_taken_.set().reset(own_slot_);
  }
  if (!report_thread::add([this](bool is_ready) { return take_turn(is_ready); },
                          "devices won't be shared")) {
    socket_.close();
    return "Spillway can't start a thread";
  }
  for (const Instant end = real_now() + longest_wait_for_first_figures; real_now() < end;) {
    if (const LockGuard locked(mutex_); heard_.size() == may_be_taken_.count()) break;
    std::this_thread::sleep_for(200us);
  }
  return {};
}

std::vector<Neighbourhood::Neighbour> Exchange::neighbours() {
  const Instant now = real_now();
  std::vector<Neighbour> all;
  const LockGuard locked(mutex_);
  all.reserve(heard_.size());
  for (const auto& [slot, heard] : heard_) {
    all.push_back({static_cast<std::uint64_t>(heard.pid) * slots + slot, heard.figures,
                   now - heard.time > time_until_silent});
  }
  return all;
}

std::map<int, size_t> Exchange::demands_by_pid() {
  std::map<int, size_t> demands;
  const LockGuard locked(mutex_);
  for (const auto& [slot, heard] : heard_) {
    const ShareFigures& figures = heard.figures;
    if (heard.pid > 0)
      demands[heard.pid] = std::max(figures.held, figures.is_busy ? figures.wanted : 0);
  }
  return demands;
}

void Exchange::announce() noexcept {
  if (!must_send_.exchange(true)) report_thread::wake();
}

report_thread::Wait Exchange::take_turn(bool has_messages) noexcept {
  // The program may close descriptors that it never opened. The job is alone from then on.
  if (!socket_.is_still_ours()) {
    const LockGuard locked(mutex_);
    heard_.clear();
    return {};
  }
  try {
    if (has_messages) receive();
    if (must_send_.exchange(false) || real_now() >= next_sending_) {
      next_sending_ = real_now() + between_sendings;
      send();
    }
  } catch (const std::bad_alloc&) {
    // The figures are sent again soon, in both directions.
  }
  return {socket_.get(), POLLIN, next_sending_};
}

/// It reads a limited number of datagrams, so that a flood doesn't stop the thread's other tasks.
void Exchange::receive() {
  for (size_t count = 0; count < 4 * slots; ++count) {
    Message got{};
    int pid = 0;
    const Received received = receive_one(socket_.get(), got, pid);
    if (received == Received::nothing) return;
    if (received == Received::unusable || got.slot >= slots || got.slot == own_slot_ ||
        std::max({got.held, got.fixed, got.wanted, got.unshared}) > device_bytes_) {
      continue;
    }
    {
      const LockGuard locked(mutex_);
      may_be_taken_.set(got.slot);
      const auto [entry, is_new] = heard_.try_emplace(got.slot);
      if (is_new || entry->second.pid != pid) must_send_ = true;
      const size_t leftovers = std::min<size_t>(got.leftovers, device_bytes_);
      entry->second = {pid,
                       {got.held, got.fixed, got.wanted, leftovers, got.unshared, got.is_busy != 0,
                        got.is_waiting != 0},
                       real_now()};
    }
    if (got.is_waiting != 0) alarm_.ring();
  }
}

/// Each sending has a new socket. A datagram counts against its sender's buffer until it is read,
/// so a stopped neighbour would otherwise fill that buffer, and silence this process.
void Exchange::send() {
  std::bitset<slots> receivers;
  {
    const LockGuard locked(mutex_);
    receivers = may_be_taken_;
  }
  if (receivers.none()) return;
  const ShareFigures own = own_figures_();
  const Message message{own_slot_,     own.held,     own.fixed,   own.wanted,
                        own.leftovers, own.unshared, own.is_busy, own.is_waiting};
  const FileDescriptor sender(new_socket());
  for (size_t slot = 0; slot < slots && sender.is_open(); ++slot) {
    if (!receivers[slot]) continue;
    const SocketAddress to(name_, slot);
    if (sendto(sender.get(), &message, sizeof message, MSG_NOSIGNAL, to.get(), to.length) < 0 &&
        errno == ECONNREFUSED) {
      const LockGuard locked(mutex_);
      may_be_taken_.reset(slot);
      heard_.erase(slot);
    }
  }
}

}  // namespace spillway
