#include "interpose/callers/linked_nccl.h"

#include <algorithm>

namespace spillway {
namespace {

/// NCCL exports each function under a second name too, with the prefix "pnccl", for profilers.
bool is_named_as_nccl(std::string_view name) {
  return name.starts_with("nccl") || name.starts_with("pnccl");
}

/// Appends a range for each series of NCCL's exported functions that no other exported function
/// interrupts.
void add_ranges(const ElfImage& image, std::vector<CodeRange>& ranges) {
  std::vector<CodeRange> functions;
  std::vector<Address> starts_of_others;
  for (const ElfImage::Symbol& symbol : image.symbols()) {
    if (!ElfImage::defines_function(symbol)) continue;
    if (is_named_as_nccl(image.name_of(symbol))) {
      functions.push_back({image.address_of(symbol), symbol.st_size});
    } else if (ELF64_ST_BIND(symbol.st_info) != STB_WEAK) {
      // Weak functions are skipped. They are typically template instances, which NCCL's own object
      // files contain too, so they don't mark the end of NCCL's code.
      starts_of_others.push_back(image.address_of(symbol));
    }
  }
  std::ranges::sort(functions, {}, &CodeRange::start);
  std::vector<bool> follows_another(functions.size() + 1);
  follows_another.front() = true;
  for (const Address start : starts_of_others) {
    const auto next = std::ranges::upper_bound(functions, start, {}, &CodeRange::start);
    follows_another[static_cast<size_t>(next - functions.begin())] = true;
  }
  for (size_t at = 0; at < functions.size(); ++at) {
    if (follows_another[at]) ranges.push_back(functions[at]);
    ranges.back().size = functions[at].start + functions[at].size - ranges.back().start;
  }
}

}  // namespace

std::vector<CodeRange> code_of_nccl(const Module& module) {
  std::vector<CodeRange> ranges;
  const ElfImage image(module.bias, module.segments);
  if (image.definition_of("ncclCommInitRank") != nullptr) add_ranges(image, ranges);
  return ranges;
}

}  // namespace spillway
