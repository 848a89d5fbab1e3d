#include "interpose/first_refusals.h"

#include "report/base/text.h"

namespace spillway {

unsigned FirstRefusals::times_refused(int device, size_t bytes) noexcept {
  if (last_.device != device || last_.bytes != bytes) note_that_this_thread_gave_up();
  return last_.times;
}

void FirstRefusals::note(int device, size_t bytes, bool was_refused_first) noexcept {
  if (last_.times > 0) --unanswered_;
  last_ = {device, bytes, was_refused_first ? last_.times + 1 : 0};
  if (!was_refused_first) return;
  latest_device_ = device;
  latest_bytes_ = bytes;
  ++unanswered_;
}

void FirstRefusals::note_that_this_thread_gave_up() noexcept {
  if (last_.times == 0) return;
  explain(last_.device, last_.bytes);
  note(0, 0, false);
}

void FirstRefusals::explain_unanswered() noexcept {
  if (unanswered_ > 0) explain(latest_device_, latest_bytes_);
}

void FirstRefusals::explain(int device, size_t bytes) noexcept try {
  once_.warn(
      "device %d was full, so a request for %s was refused to make its caller empty its cache, but "
      "the caller didn't ask again, as in torch.cuda.use_mem_pool or CuPy with no pool; "
      "SPILLWAY_REFUSE_FIRST=off lets such a request spill",
      device, readable_size(bytes).c_str());
} catch (const std::bad_alloc&) {
  // There is no memory for the message.
}

}  // namespace spillway
