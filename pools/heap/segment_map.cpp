#include "pools/heap/segment_map.h"

namespace spillway {

/// A treap needs random priorities. A hash of the address serves as one, and needs no storage.
std::uint64_t SegmentMap::Node::priority() const noexcept {
  const std::uint64_t mixed = base * 0x9E3779B97F4A7C15ULL;
  return (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15ULL;
}

void SegmentMap::prepare() {
  if (spare_ == nullptr) spare_ = &nodes_.emplace_back();
}

void SegmentMap::insert(Segment& segment) noexcept {
  ++version_;
  Node& node = *spare_;
  spare_ = node.higher;
  node.base = segment.extent.base;
  node.end = segment.extent.end();
  node.segment = &segment;
  Link* place = &root_;
  while (*place != nullptr && place->load()->priority() > node.priority()) {
    place = &place->load()->towards(node.base);
  }
  // The subtree that was there splits into the new node's two children.
  Link* lower = &node.lower;
  Link* higher = &node.higher;
  for (Node* rest = place->exchange(&node); rest != nullptr;) {
    Link*& side = rest->base < node.base ? lower : higher;
    *side = rest;
    side = &rest->towards(node.base);
    rest = *side;
  }
  *lower = *higher = nullptr;
  ++version_;
}

void SegmentMap::erase(const Segment& segment) noexcept {
  ++version_;
  const Address base = segment.extent.base;
  Link* place = &root_;
  while (place->load()->base != base) place = &place->load()->towards(base);
  // Merge the node's two subtrees by priority, and put the result in its place.
  Node& node = **place;
  Node* lower = node.lower;
  Node* higher = node.higher;
  while (lower != nullptr && higher != nullptr) {
    Node*& top = lower->priority() > higher->priority() ? lower : higher;
    *place = top;
    place = &top->towards(base);
    top = *place;
  }
  *place = lower != nullptr ? lower : higher;
  node.higher = spare_;
  spare_ = &node;
  ++version_;
}

Segment* SegmentMap::first_from(Address address) const noexcept {
  Segment* found = nullptr;
  for (const Node* node = root_; node != nullptr;) {
    if (address < node->end) found = node->segment;
    node = address < node->end ? node->lower : node->higher;
  }
  return found;
}

bool SegmentMap::may_contain(Address address) const noexcept {
  const std::uint64_t version = version_;
  for (Node* node = root_; version % 2 == 0 && version_ == version; node = node->towards(address)) {
    if (node == nullptr) return false;
    if (address >= node->base && address < node->end) break;
  }
  return true;
}

}  // namespace spillway
