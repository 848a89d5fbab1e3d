#include "interpose/process/metered_requests.h"

#include "interpose/callers/test_meter.h"
#include "interpose/process/library.h"

namespace spillway {

TraceSink* MeteredRequests::sink() noexcept {
  return TestMeter::in_use() != nullptr ? this : trace_;
}

void MeteredRequests::note(Action action, const TracedBlock& block,
                           const Account& account) noexcept {
  try {
    if (action != Action::refuse) meter(action, block);
  } catch (const std::exception&) {
    // The block goes uncounted, which mustn't fail the program's request.
  }
  if (trace_ != nullptr) trace_->note(action, block, account);
}

void MeteredRequests::meter(Action action, const TracedBlock& block) const {
  Library* library = Library::running();
  if (library == nullptr ||
      library->callers().is_of_pytorchs_cache(library->call_sites().stack_of(block.site))) {
    return;
  }
  // A block without an address has a number, which is unique only on its own device.
  constexpr unsigned bits_of_a_number = 48;
  const Address key = block.address != 0 ? block.address
                                         : block.trace_address +
                                               (static_cast<Address>(device_) << bits_of_a_number);
  if (action == Action::free) return TestMeter::in_use()->freed(key);
  TestMeter::in_use()->allocated(key, block.bytes, block.site);
}

}  // namespace spillway
