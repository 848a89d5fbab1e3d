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

// Processes of different releases may meet, so a change to either layout needs a new mark.
using Mark = std::array<char, 40>;
constexpr Mark token_mark{"Spillway slice, format 1"};

struct Token {
  Mark mark = token_mark;
  std::int64_t segment = 0;
  std::uint64_t slot = 0;  ///< Numbered through all the exporter's segments.
  std::uint64_t key = 0;
};

struct Slot {
  std::atomic<std::uint64_t> key;  ///< 0 while it is vacant.
  SliceRecord record;
};

constexpr size_t slots_in_segment = 4096;
constexpr size_t segment_bytes = slots_in_segment * sizeof(Slot);

Slot& slot_in(void* segment, size_t number) {
  return static_cast<Slot*>(segment)[number % slots_in_segment];
}

/// Null, with `errno` set, if it fails.
void* attach(int segment, int flags) {
  void* address = shmat(segment, nullptr, flags);
  return address != reinterpret_cast<void*>(-1) ? address : nullptr;
}

/// Keys count up from here, so that a token means nothing to a later owner of its segment's id.
std::uint64_t first_key() {
  auto key =
      static_cast<std::uint64_t>(std::chrono::system_clock::now().time_since_epoch().count());
  [[maybe_unused]] const ssize_t count = getrandom(&key, sizeof key, GRND_NONBLOCK);
  return key / 2;
}

}  // namespace

CUipcMemHandle SliceRecords::publish(const SliceRecord& record) {
  if (vacant_.empty()) add_segment();
  const size_t number = vacant_.back();
  vacant_.pop_back();
  const Segment& segment = segments_[number / slots_in_segment];
  Slot& slot = slot_in(segment.slots, number);
  slot.record = record;
  slot.key = ++last_key_;
  return std::bit_cast<CUipcMemHandle>(
      Token{.segment = segment.id, .slot = number, .key = last_key_});
}

void SliceRecords::withdraw(const CUipcMemHandle& token) noexcept {
  const size_t number = std::bit_cast<Token>(token).slot;
  slot_in(segments_[number / slots_in_segment].slots, number).key = 0;
  vacant_.push_back(number);  // Within the capacity that `add_segment` reserved.
}

void SliceRecords::add_segment() {
  const size_t first = segments_.size() * slots_in_segment;
  segments_.reserve(segments_.size() + 1);
  vacant_.reserve(first + slots_in_segment);

  const int id = shmget(IPC_PRIVATE, segment_bytes, 0600);
  void* slots = id >= 0 ? attach(id, 0) : nullptr;
  const int error = errno;
  if (id >= 0) shmctl(id, IPC_RMID, nullptr);
  if (slots == nullptr) throw std::system_error(error, std::generic_category());
  madvise(slots, segment_bytes, MADV_DONTFORK);  // Or a child would keep the records alive.

  if (segments_.empty()) last_key_ = first_key();
  segments_.push_back({id, slots});
  for (size_t number = first + slots_in_segment; number > first;) vacant_.push_back(--number);
}

bool is_token(const CUipcMemHandle& handle) noexcept {
  return std::bit_cast<Token>(handle).mark == token_mark;
}

std::optional<SliceRecord> read_record(const CUipcMemHandle& token) noexcept {
  const auto [mark, segment, number, key] = std::bit_cast<Token>(token);
  const auto id = static_cast<int>(segment);
  void* slots = attach(id, SHM_RDONLY);
  if (slots == nullptr) return std::nullopt;
  std::optional<SliceRecord> record;
  shmid_ds status{};
  if (key != 0 && shmctl(id, IPC_STAT, &status) == 0 && status.shm_segsz == segment_bytes) {
    // The exporter may withdraw the record while it is being read.
    const Slot& slot = slot_in(slots, number);
    if (slot.key == key) record = slot.record;
    if (slot.key != key) record.reset();
  }
  shmdt(slots);
  return record;
}

}  // namespace spillway
