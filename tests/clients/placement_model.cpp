// Plays a trace of uses (see tests/bench/use_traces.py) through the placement policy alone, with no
// driver and no clock. For each step it prints the bytes used, those of them on the host, the bytes
// moved, and the policy's own estimate of the share.
//
// usage: placement_model DEVICE_BYTES SECONDS_FOR_A_LAUNCH pointers|tensors order|use < TRACE
#include <iostream>
#include <sstream>

#include "pools/residency/planners.h"

using namespace spillway;
using sizing::granule;

namespace {

class Model {
 public:
  Model(size_t device_bytes, double launch_seconds, bool has_tensors, bool by_use)
      : room_(device_bytes),
        most_swapped_(by_use ? most_swapped_in_a_round(device_bytes) : 0),
        launch_seconds_(launch_seconds),
        has_tensors_(has_tensors) {}

  void add(std::uint64_t id, size_t bytes) {
    const size_t on_device = std::min(bytes, round_down(room_, granule));
    room_ -= on_device;
    const auto places = std::make_shared<GranuleMap>(bytes, round_up(bytes - on_device, granule));
    segments_[id] = places;
    map_.add({base_of(id), bytes, id, no_site, Region::Kind::movable, places});
  }

  void remove(std::uint64_t id) {
    map_.remove(base_of(id), id);
    const auto gone = segments_.extract(id);
    if (gone) room_ += gone.mapped()->count() * granule - gone.mapped()->host_bytes();
  }

  void launch(std::istream& ranges) {
    std::vector<Address> pointers;
    size_t id = 0;
    size_t offset = 0;
    size_t bytes = 0;
    for (char colon = 0; ranges >> id >> colon >> offset >> colon >> bytes;) {
      const Address start = pointers.emplace_back(base_of(id) + offset);
      if (has_tensors_) map_.buffer_ends.add_tensor(start, bytes);
      used_ += bytes;
      for (Address at = round_down(start, granule); at < start + bytes; at += granule) {
        if (segments_.at(id)->is_on_host((at - base_of(id)) / granule))
          used_on_host_ += std::min(at + granule, start + bytes) - std::max(at, start);
      }
    }
    map_.launch(pointers.size(), pointers);
    for (const Address pointer : pointers) map_.buffer_ends.remove_tensor(pointer);
    if (static_cast<double>(++launches_) * launch_seconds_ >= 0.1) place();
  }

  void end_step() {
    const Traffic estimate = map_.traffic().value_or(Traffic{});
    std::cout << std::exchange(used_, 0) << ' ' << std::exchange(used_on_host_, 0) << ' '
              << std::exchange(moved_, 0) << ' ' << estimate.on_host << ' '
              << estimate.on_host_by_use << '\n';
  }

 private:
  static Address base_of(std::uint64_t id) { return (id + 1) << 40; }

  void place() {
    map_.note_pace(launches_, static_cast<double>(launches_) * launch_seconds_);
    launches_ = 0;
    std::vector<MovableSegment> segments;
    segments.reserve(segments_.size());
    for (const auto& [id, places] : segments_) segments.push_back({base_of(id), id, places});
    for (const Move& move : plan_by_use({segments, {.free = room_}, map_}, most_swapped_)) {
      segments_.at(move.serial)->end_move(move.run, move.to_host);
      map_.note_move(move.base + move.run.offset, move.run.bytes, move.to_host);
      room_ += move.to_host ? move.run.bytes : -move.run.bytes;
      moved_ += move.run.bytes;
    }
  }

  HeatMap map_;
  std::map<std::uint64_t, std::shared_ptr<GranuleMap>> segments_;  ///< By id.
  size_t room_;
  size_t most_swapped_;
  double launch_seconds_;
  bool has_tensors_;
  size_t launches_ = 0;
  size_t used_ = 0;
  size_t used_on_host_ = 0;
  size_t moved_ = 0;
};

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  Model model(std::stoul(arguments.at(0)), std::stod(arguments.at(1)), arguments.at(2) == "tensors",
              arguments.at(3) == "use");
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream fields(line.substr(1));
    size_t id = 0;
    size_t bytes = 0;
    if (line[0] == 'a' && fields >> id >> bytes) model.add(id, bytes);
    if (line[0] == 'f' && fields >> id) model.remove(id);
    if (line[0] == 'k') model.launch(fields);
    if (line[0] == 's') model.end_step();
  }
  model.end_step();
} catch (const std::exception& error) {
  std::cerr << "placement_model: " << error.what() << '\n';
  return 1;
}
