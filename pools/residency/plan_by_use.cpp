// The planner that keeps the coldest granules on the host, and the one that undoes its swaps.
#include "pools/residency/planners.h"

namespace spillway {
namespace {

using sizing::granule;

/// A granule on the host must be this many times as hot as one on the device to take its place.
constexpr float hysteresis = 1.2F;

/// Each earlier move of either granule adds this to the factor, for up to ten moves. So two
/// granules of about the same heat soon stop changing places.
constexpr float hysteresis_for_a_move = 0.1F;

/// A round of swaps is made only if it saves this share of the traffic to the host.
constexpr double least_gain = 0.02;

/// A job that repeats itself has been placed already, and small gains are then mostly drift in the
/// heat. So a round must save more.
constexpr double least_gain_when_steady = 0.15;

constexpr size_t granules_in_a_turn = 32;

struct Candidate {
  Address address() const noexcept { return segment->base + index * granule; }

  const MovableSegment* segment;
  size_t index;
  float heat;
  int earlier_moves;
};

/// Keeps the `count` hottest or coldest candidates, in that order. Among equals, neighbours stay
/// together, so that moves are long runs.
void keep_first(std::vector<Candidate>& candidates, size_t count, bool hottest) {
  const auto end =
      candidates.begin() + static_cast<std::ptrdiff_t>(std::min(count, candidates.size()));
  std::ranges::partial_sort(candidates, end, {}, [hottest](const Candidate& each) {
    return hottest ? std::pair(-each.heat, each.address()) : std::pair(each.heat, ~each.address());
  });
  candidates.erase(end, candidates.end());
}

/// Takes up to `count` granules off the front of `chosen`, and adds them to the plan.
void append_runs(std::span<Candidate>& chosen, size_t count, bool to_host,
                 std::vector<Move>& moves) {
  const std::span<Candidate> taken = chosen.first(std::min(count, chosen.size()));
  chosen = chosen.subspan(taken.size());
  for (const Candidate& each : taken) add_to_plan(moves, *each.segment, each.index, to_host);
}

/// Free room is filled first. Then granules leave before others take their place. The two sides
/// take turns in small groups, so that the host never holds much more during a round than after it.
std::vector<Move> take_turns(std::span<Candidate> leaving, std::span<Candidate> arriving) {
  std::ranges::sort(leaving, {}, &Candidate::address);
  std::ranges::sort(arriving, {}, &Candidate::address);
  std::vector<Move> moves;
  append_runs(arriving, saturating_sub(arriving.size(), leaving.size()), false, moves);
  append_runs(leaving, saturating_sub(leaving.size(), arriving.size()), true, moves);
  while (!arriving.empty()) {
    append_runs(leaving, granules_in_a_turn, true, moves);
    append_runs(arriving, granules_in_a_turn, false, moves);
  }
  return moves;
}

}  // namespace

std::vector<Move> plan_by_use(const Situation& situation, size_t most_swapped) {
  const HeatMap& heat = situation.heat;
  std::vector<Candidate> on_host;
  std::vector<Candidate> on_device;
  double host_traffic = 0;
  for (const MovableSegment& segment : situation.segments) {
    const std::span<const HeatMap::Granule> known = heat.granules_of(segment.base, segment.serial);
    for (size_t at = 0; at < segment.granules->count(); ++at) {
      const HeatMap::Granule each = at < known.size() ? known[at] : HeatMap::Granule{};
      const GranuleMap::Place place = segment.granules->place(at);
      if (place == GranuleMap::Place::host) {
        on_host.push_back({&segment, at, each.heat, each.moves});
        host_traffic += each.heat;
      } else if (place == GranuleMap::Place::device) {
        on_device.push_back({&segment, at, heat.least_heat(each), each.moves});
      }
    }
  }

  const size_t swaps = most_swapped / granule;
  size_t arriving = std::min(situation.room.free / granule, on_host.size());
  size_t leaving = std::min(round_up(situation.room.excess, granule) / granule, on_device.size());
  keep_first(on_host, arriving + swaps, true);
  keep_first(on_device, leaving + swaps, false);

  size_t swapped = 0;
  double gain = 0;
  for (; arriving + swapped < on_host.size() && leaving + swapped < on_device.size(); ++swapped) {
    const Candidate& hot = on_host[arriving + swapped];
    const Candidate& cold = on_device[leaving + swapped];
    const auto moves = static_cast<float>(std::min(hot.earlier_moves + cold.earlier_moves, 10));
    if (hot.heat <= cold.heat * (hysteresis + hysteresis_for_a_move * moves)) break;
    gain += hot.heat - cold.heat;
  }
  const double least = heat.is_steady() ? least_gain_when_steady : least_gain;
  if (gain >= least * host_traffic || swapped == swaps) {
    arriving += swapped;
    leaving += swapped;
  }

  return take_turns(std::span(on_device).first(leaving), std::span(on_host).first(arriving));
}

void note_origins(std::span<const Move> plan, Origins& origins) {
  for (const Move& move : plan) {
    for (size_t at = move.run.first(); at < move.run.end(); ++at) {
      Origin& origin = origins[move.base + at * granule];
      if (origin.serial != move.serial) origin = {move.serial, !move.to_host};
    }
  }
}

std::vector<Move> plan_return(const Situation& situation, const Origins& origins) {
  std::vector<Candidate> leaving;
  std::vector<Candidate> arriving;
  for (const MovableSegment& segment : situation.segments) {
    const Address end = segment.base + segment.granules->count() * granule;
    for (const auto& [address, origin] :
         std::ranges::subrange(origins.lower_bound(segment.base), origins.lower_bound(end))) {
      const size_t index = (address - segment.base) / granule;
      if (origin.serial != segment.serial || origin.is_host == segment.granules->is_on_host(index))
        continue;
      (origin.is_host ? leaving : arriving).push_back({&segment, index, 0, 0});
    }
  }
  const size_t free = situation.room.free / granule;
  leaving.resize(std::min(leaving.size(), saturating_sub(arriving.size(), free)));
  arriving.resize(std::min(arriving.size(), leaving.size() + free));
  return take_turns(leaving, arriving);
}

}  // namespace spillway
