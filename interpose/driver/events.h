// Events, which are kept for reuse, and which go with their context.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "interpose/driver/driver.h"
#include "pools/spin_lock.h"

namespace spillway {

/// The events of one context, for one lifetime of its handle.
struct EventStock {
  explicit EventStock(CUcontext context) : context(context) {}

  CUcontext context;
  std::atomic<bool> has_ended{false};
  SpinLock lock;
  std::vector<CUevent> spares;
};

/// Goes back to its stock when it is destroyed.
class LentEvent {
 public:
  explicit LentEvent(std::shared_ptr<EventStock> stock) : stock_(std::move(stock)) {}
  LentEvent(const LentEvent&) = delete;
  LentEvent& operator=(const LentEvent&) = delete;
  ~LentEvent();

  /// These need `context_lifetimes`. The stream must be of the stock's context.
  CUresult record(CUstream stream);
  CUresult record_whole_context();

  /// Both are true if the context has ended.
  bool passed() const noexcept { return succeeds(driver().cuEventQuery); }
  bool wait() const noexcept { return succeeds(driver().cuEventSynchronize); }

 private:
  CUresult borrow();
  bool succeeds(const DriverCall<CUresult(CUevent)>& call) const noexcept;

  std::shared_ptr<EventStock> stock_;
  CUevent handle_ = nullptr;
};

class EventStocks {
 public:
  /// Needs `context_lifetimes`.
  std::shared_ptr<EventStock> of(CUcontext context);

  /// The context's work is over, and its events have gone with it.
  void forget(CUcontext ended);

 private:
  SpinLock lock_;
  std::map<CUcontext, std::shared_ptr<EventStock>> stocks_;
};

}  // namespace spillway
