#include "tests/sim/card.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "tests/sim/overcommit.h"
#include "tests/sim/timing.h"

namespace sim {
namespace {

/// `alloc_root_chunk` asks for this many chunks at a time, and keeps those that it doesn't need.
constexpr size_t chunks_in_a_batch = 64;

constexpr int most_processes = 256;

// Each process locks the byte of the shared file that has its index, until it ends. The byte after
// those guards the file's contents.
constexpr int guard_byte = most_processes;

/// Applies an `fcntl` command to one byte, and returns the kind of lock that it reports or -1.
int lock_byte(int file, int command, short type, int byte) {
  struct flock range {};
  range.l_type = type;
  range.l_start = byte;
  range.l_len = 1;
  return TEMP_FAILURE_RETRY(fcntl(file, command, &range)) == 0 ? range.l_type : -1;
}

[[noreturn]] void give_up(const std::string& path, const char* why) {
  std::fprintf(stderr, "simulator: can't share %s of SIMCUDA_NODE: %s\n", path.c_str(), why);
  std::_Exit(1);
}

}  // namespace

struct Card::Entry {
  std::uint64_t serial;  ///< 0 while the entry is vacant.
  std::uint64_t since;   ///< When it got its content.
  int process;
  Content content;
};

/// One `Entry` for each granule of the card follows it. All zeros stand for an empty card.
struct Card::State {
  size_t capacity;
  size_t chunks;  ///< Those that have an entry.
  size_t spare_chunks;
  size_t next_index;
  std::uint64_t clock;
  std::array<bool, most_processes> has_joined;
  std::array<int, most_processes> pids;
  std::array<size_t, most_processes> plain_bytes;
};

class Card::Lock {
 public:
  explicit Lock(Card& card) : card_(card) {
    if (card.state_ == nullptr) card.open();
    if (card.file_ < 0) return;
    lock_byte(card.file_, F_SETLKW, F_WRLCK, guard_byte);
    card.forget_ended_processes();
  }
  Lock(Lock&&) = delete;
  ~Lock() {
    if (card_.file_ >= 0) lock_byte(card_.file_, F_SETLK, F_UNLCK, guard_byte);
  }

 private:
  Card& card_;
};

void Card::open() {
  const size_t bytes = sizeof(State) + capacity_ / granule * sizeof(Entry);
  if (path_.empty()) {
    state_ = static_cast<State*>(std::calloc(1, bytes));
    return;
  }
  mkdir(path_.substr(0, path_.rfind('/')).c_str(), 0700);
  file_ = ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file_ < 0) give_up(path_, std::strerror(errno));
  lock_byte(file_, F_SETLKW, F_WRLCK, guard_byte);
  bool is_in_use = false;
  for (int other = 0; other < most_processes && !is_in_use; ++other) {
    is_in_use = lock_byte(file_, F_GETLK, F_WRLCK, other) != F_UNLCK;
  }
  if (!is_in_use &&
      (ftruncate(file_, 0) != 0 || ftruncate(file_, static_cast<off_t>(bytes)) != 0)) {
    give_up(path_, std::strerror(errno));
  }
  void* shared = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  if (shared == MAP_FAILED) give_up(path_, std::strerror(errno));
  state_ = static_cast<State*>(shared);
  if (is_in_use && state_->capacity != capacity_) {
    give_up(path_, "another process uses it with a different SIMCUDA_MIB");
  }
  state_->capacity = capacity_;
  join();
}

void Card::join() {
  process_ = -1;
  forget_ended_processes();
  const auto* vacant = std::ranges::find(state_->has_joined, false);
  if (vacant == state_->has_joined.end()) give_up(path_, "too many processes use it");
  process_ = static_cast<int>(vacant - state_->has_joined.begin());
  lock_byte(file_, F_SETLK, F_WRLCK, process_);
  state_->has_joined[process_] = true;
  state_->pids[process_] = getpid();
}

void Card::forget_ended_processes() {
  for (int other = 0; other < most_processes; ++other) {
    if (!state_->has_joined[other] || other == process_ ||
        lock_byte(file_, F_GETLK, F_WRLCK, other) != F_UNLCK) {
      continue;
    }
    state_->has_joined[other] = false;
    state_->plain_bytes[other] = 0;
    for (Entry& entry : std::span(entries(), capacity_ / granule)) {
      if (entry.serial != 0 && entry.process == other) vacate(entry);
    }
  }
}

Card::Entry* Card::entries() const { return reinterpret_cast<Entry*>(state_ + 1); }

void Card::vacate(Entry& entry) {
  entry.serial = 0;
  --state_->chunks;
}

size_t Card::unclaimed() const {
  const size_t processes = file_ < 0 ? 1 : most_processes;
  const auto& plain = state_->plain_bytes;
  return capacity_ - std::accumulate(plain.begin(), plain.begin() + processes, size_t{0}) -
         (state_->chunks + state_->spare_chunks) * granule;
}

/// Evicts that many chunks, or none if there aren't enough. Returns how many it has evicted. It
/// goes by content and age alone, whatever was advised and whichever process they belong to.
size_t Card::evict(size_t chunks) {
  const size_t spare = std::min(chunks, state_->spare_chunks);
  std::vector<Entry*> victims;
  for (Entry& entry : std::span(entries(), spare < chunks ? capacity_ / granule : 0)) {
    if (entry.serial != 0 && entry.content != Content::unevictable) victims.push_back(&entry);
  }
  if (!victims.empty()) log_overcommit("an eviction");
  if (spare + victims.size() < chunks) return 0;
  const auto last = victims.begin() + static_cast<std::ptrdiff_t>(chunks - spare);
  std::ranges::partial_sort(victims, last, {},
                            [](Entry* entry) { return std::pair(entry->content, entry->since); });
  std::for_each(victims.begin(), last, [this](Entry* entry) {
    if (entry->content == Content::resident) timing::queue_on_link(timing::Transfer::copy);
    vacate(*entry);
  });
  state_->spare_chunks -= spare;
  return chunks;
}

size_t Card::free_bytes() {
  const Lock locked(*this);
  return unclaimed();
}

std::map<int, size_t> Card::plain_bytes_by_pid() {
  const Lock locked(*this);
  std::map<int, size_t> bytes{{getpid(), state_->plain_bytes[process_]}};
  for (int other = 0; other < most_processes; ++other) {
    if (state_->has_joined[other]) bytes[state_->pids[other]] = state_->plain_bytes[other];
  }
  return bytes;
}

bool Card::allocate(size_t bytes) {
  const Lock locked(*this);
  const size_t free = unclaimed();
  if (bytes > free && evict((bytes - free + granule - 1) / granule) == 0) return false;
  state_->plain_bytes[process_] += bytes;
  return true;
}

void Card::release(size_t bytes) {
  const Lock locked(*this);
  state_->plain_bytes[process_] -= bytes;
}

std::optional<Card::Chunk> Card::take_chunk(Content content, bool in_batches) {
  const Lock locked(*this);
  const size_t free = unclaimed() / granule;
  if (state_->spare_chunks > 0) {
    --state_->spare_chunks;
  } else if (free > 0) {
    if (in_batches) state_->spare_chunks = std::min(free, chunks_in_a_batch) - 1;
  } else if (evict(1) == 0) {
    log_overcommit("no room for a page");
    return std::nullopt;
  }
  size_t& index = state_->next_index;
  while (entries()[index].serial != 0) index = (index + 1) % (capacity_ / granule);
  const std::uint64_t now = ++state_->clock;
  entries()[index] = {now, now, process_, content};
  ++state_->chunks;
  return Chunk{index, now};
}

bool Card::holds(const Chunk& chunk) {
  return __atomic_load_n(&entries()[chunk.index].serial, __ATOMIC_RELAXED) == chunk.serial;
}

void Card::mark(const Chunk& chunk, Content content) {
  const Lock locked(*this);
  if (holds(chunk)) entries()[chunk.index] = {chunk.serial, ++state_->clock, process_, content};
}

/// `free_chunk` returns one chunk to the card for each that is freed, so the spare ones stay.
void Card::give_back(const Chunk& chunk) {
  const Lock locked(*this);
  if (holds(chunk)) vacate(entries()[chunk.index]);
}

}  // namespace sim
