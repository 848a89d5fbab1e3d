#include "interpose/process/this_thread.h"

#include <pthread.h>

#include "interpose/driver/driver_libraries.h"
#include "report/stacks/given_names.h"

namespace spillway {

const ThreadContext* ThisThread::learn_context(CUcontext handle) {
  Library* library = Library::start();
  if (library == nullptr) return nullptr;
  library->begin_reporting();
  // While this thread destroys a context, the driver may run a library's callback that calls CUDA.
  // Serving that call could deadlock, because other threads may hold the allocator's locks while
  // they wait for the destruction to finish. So the driver serves such calls itself.
  if (ContextLifetimes::is_this_thread_destroying() || frees_can_bypass_hooks) return nullptr;

  std::shared_lock alive(context_lifetimes);
  Context* context = library->registry().context_for(handle);
  alive.unlock();
  if (context == nullptr) return nullptr;
  Account& account = open_account(context->device());
  return &(contexts_[contexts_learnt_++ % contexts_.size()] = {handle, context, &account});
}

Account& ThisThread::account_on(Device& device) {
  const ThreadContext* here = current();
  return here != nullptr && &here->context->device() == &device ? *here->account
                                                                : open_account(device);
}

Account& ThisThread::open_account(Device& device) {
  // `ThisThread` has no destructor, so a pthread key closes the accounts when the thread exits.
  static const std::optional<pthread_key_t> exit_key = [] {
    pthread_key_t key{};
    return pthread_key_create(&key, at_thread_exit) == 0 ? std::optional(key) : std::nullopt;
  }();
  if (exit_key) pthread_setspecific(*exit_key, this);

  if (account_id_ == 0) account_id_ = new_account_id();
  const int thread_id = kernel_thread_id();
  return device.allocator().open_account(account_id_, thread_id, name_of_thread(thread_id));
}

void ThisThread::forget_contexts() {
  contexts_ = {};
  contexts_learnt_ = 0;
  if (Library::running() == nullptr) return;
  // Taking the lock waits for any thread that is destroying a context.
  const std::shared_lock alive(context_lifetimes);
  epoch_ = Registry::epoch;
}

void ThisThread::at_thread_exit(void* self) noexcept {
  auto& thread = *static_cast<ThisThread*>(self);
  thread.contexts_ = {};
  try {
    const std::string name = name_of_thread(kernel_thread_id());
    for_each_device(
        [&](Device& device) { device.allocator().close_account(thread.account_id_, name); });
    GivenNames::of_threads().forget(static_cast<std::uint64_t>(kernel_thread_id()));
  } catch (const std::exception&) {
    // The account stays listed as if its thread were still running.
  }
}

}  // namespace spillway
