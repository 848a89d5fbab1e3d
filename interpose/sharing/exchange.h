// Carries the figures of SPILLWAY_SHARE=on between one user's processes on one device.
//
// Each process takes one of 64 slots, by binding a datagram socket in the abstract namespace whose
// name holds the user, the device's UUID and the slot. It sends its figures to the other slots four
// times a second. So there is no daemon, no lock and no file, and the kernel frees a slot however
// its process ends. Processes in another network namespace are neither heard nor told.
#pragma once

#include <bitset>
#include <functional>
#include <map>

#include "pools/residency/sharing.h"
#include "report/base/files.h"
#include "report/base/report_thread.h"

namespace spillway {

/// The report thread does its sending and receiving, so it must never be destroyed once it has
/// joined.
class Exchange final : public Neighbourhood {
 public:
  /// `own_figures` mustn't call the driver. `alarm` rings when a neighbour's request is waiting.
  Exchange(const std::string& uuid, size_t device_bytes, std::function<ShareFigures()> own_figures,
           Alarm& alarm);

  /// Takes a slot, and waits a moment for the neighbours' first figures. Returns why it couldn't,
  /// or an empty string.
  std::string join();

  /// Call this in a forked child, which would otherwise keep its parent's slot after the parent has
  /// ended.
  void leave_in_child() const noexcept { socket_.close(); }

  std::vector<Neighbour> neighbours() override;
  void announce() noexcept override;

  /// What each neighbour holds or wants, whichever is more, by its pid. It leaves out those in
  /// another pid namespace.
  std::map<int, size_t> demands_by_pid();

 private:
  static constexpr size_t slots = 64;

  struct Heard {
    int pid = 0;
    ShareFigures figures;
    Instant time;
  };

  report_thread::Wait take_turn(bool has_messages) noexcept;
  void receive();
  void send();

  std::string name_;  ///< That of each socket, less the slot's number.
  size_t device_bytes_;
  std::function<ShareFigures()> own_figures_;
  Alarm& alarm_;
  OwnDescriptor socket_;
  size_t own_slot_ = 0;
  std::atomic<bool> must_send_{true};
  Instant next_sending_;

  Mutex mutex_;
  std::bitset<slots> may_be_taken_ GUARDED_BY(mutex_);  ///< The other slots that are sent to.
  std::map<size_t, Heard> heard_ GUARDED_BY(mutex_);    ///< By slot.
};

}  // namespace spillway
