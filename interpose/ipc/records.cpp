#include "interpose/ipc/records.h"

#include <sys/mman.h>
#include <sys/random.h>
#include <sys/shm.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <chrono>
#include <system_error>

namespace spillway {
namespace {

// The exporter and the importer may run different releases of Spillway, so any change to the layout
// of `Token` or `Slot` needs a new `token_mark`.
using Mark = std::array<char, 40>;
constexpr Mark token_mark{"Spillway slice, format 1"};

/// The contents of a `CUipcMemHandle` that is a token.
struct Token {
  Mark mark = token_mark;

  /// The System V id of the shared memory that holds the record.
  std::int64_t shm = 0;

  /// The record's slot, numbered consecutively through all of the exporter's shared memory.
  std::uint64_t slot = 0;

  /// Must equal the slot's key. Otherwise the record has been withdrawn, or the slot reused.
  std::uint64_t key = 0;
};

struct Slot {
  std::atomic<std::uint64_t> key;  ///< 0 while the slot is free.
  SliceRecord record;
};

constexpr size_t slots_per_shm = 4096;
constexpr size_t shm_bytes = slots_per_shm * sizeof(Slot);

Slot& slot_in(void* shm, size_t number) { return static_cast<Slot*>(shm)[number % slots_per_shm]; }

/// Maps System V shared memory. Returns null, with `errno` set, on failure.
void* attach(int shm, int flags) {
  void* address = shmat(shm, nullptr, flags);
  return address != reinterpret_cast<void*>(-1) ? address : nullptr;
}

/// Returns a random number for keys to count up from. The kernel reuses the ids of shared memory,
/// and a stale token must not match a record of a later process that gets the same id. The clock is
/// the fallback if `getrandom` fails.
std::uint64_t first_key() {
  auto key =
      static_cast<std::uint64_t>(std::chrono::system_clock::now().time_since_epoch().count());
  [[maybe_unused]] const ssize_t count = getrandom(&key, sizeof key, GRND_NONBLOCK);
  return key / 2;
}

}  // namespace

CUipcMemHandle SliceRecords::publish(const SliceRecord& record) {
  if (vacant_.empty()) add_shared_memory();
  const size_t number = vacant_.back();
  vacant_.pop_back();
  const SharedMemory& shm = shared_memory_[number / slots_per_shm];
  Slot& slot = slot_in(shm.slots, number);
  slot.record = record;
  slot.key = ++last_key_;
  return std::bit_cast<CUipcMemHandle>(Token{.shm = shm.id, .slot = number, .key = last_key_});
}

void SliceRecords::withdraw(const CUipcMemHandle& token) noexcept {
  const size_t number = std::bit_cast<Token>(token).slot;
  slot_in(shared_memory_[number / slots_per_shm].slots, number).key = 0;
  vacant_.push_back(number);  // Can't throw: `add_shared_memory` reserved the capacity.
}

void SliceRecords::add_shared_memory() {
  const size_t first = shared_memory_.size() * slots_per_shm;
  shared_memory_.reserve(shared_memory_.size() + 1);
  vacant_.reserve(first + slots_per_shm);

  const int id = shmget(IPC_PRIVATE, shm_bytes, 0600);
  void* slots = id >= 0 ? attach(id, 0) : nullptr;
  const int error = errno;
  // Linux lets other processes attach to memory that is marked for removal, until the last detach.
  if (id >= 0) shmctl(id, IPC_RMID, nullptr);
  if (slots == nullptr) throw std::system_error(error, std::generic_category());
  // A forked child would otherwise keep the records alive after this process has ended.
  madvise(slots, shm_bytes, MADV_DONTFORK);

  if (shared_memory_.empty()) last_key_ = first_key();
  shared_memory_.push_back({id, slots});
  for (size_t number = first + slots_per_shm; number > first;) vacant_.push_back(--number);
}

bool is_token(const CUipcMemHandle& handle) noexcept {
  return std::bit_cast<Token>(handle).mark == token_mark;
}

std::optional<SliceRecord> read_record(const CUipcMemHandle& token) noexcept {
  const auto [mark, shm, number, key] = std::bit_cast<Token>(token);
  const auto id = static_cast<int>(shm);
  void* slots = attach(id, SHM_RDONLY);
  if (slots == nullptr) return std::nullopt;
  std::optional<SliceRecord> record;
  shmid_ds status{};
  if (key != 0 && shmctl(id, IPC_STAT, &status) == 0 && status.shm_segsz == shm_bytes) {
    // The exporter may withdraw the record during the copy, so the key is checked again afterwards.
    const Slot& slot = slot_in(slots, number);
    if (slot.key == key) record = slot.record;
    if (slot.key != key) record.reset();
  }
  shmdt(slots);
  return record;
}

}  // namespace spillway
