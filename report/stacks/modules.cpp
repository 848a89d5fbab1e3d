#include "report/stacks/modules.h"

#include <algorithm>
#include <cstring>

#include "report/base/files.h"
#include "report/base/text.h"

namespace spillway {
namespace {

/// Returns the GNU build id in the contents of a PT_NOTE segment, or an empty string.
std::string build_id_in(std::string_view notes, size_t alignment) {
  for (ElfW(Nhdr) note{}; notes.size() >= sizeof note;) {
    std::memcpy(&note, notes.data(), sizeof note);
    const size_t content = round_up(sizeof note + note.n_namesz, alignment);
    if (content + note.n_descsz > notes.size()) break;
    if (note.n_type == NT_GNU_BUILD_ID && notes.substr(sizeof note).starts_with("GNU")) {
      return hexadecimal(notes.substr(content, note.n_descsz));
    }
    notes.remove_prefix(std::min(notes.size(), round_up(content + note.n_descsz, alignment)));
  }
  return {};
}

Module describe(const dl_phdr_info& loaded) {
  const std::span segments(loaded.dlpi_phdr, loaded.dlpi_phnum);
  Module module{.name = loaded.dlpi_name, .bias = loaded.dlpi_addr, .segments = segments};
  const auto is_in_memory = [&](const auto& part) {
    return std::ranges::any_of(segments, [&](const auto& segment) {
      return segment.p_type == PT_LOAD && part.p_vaddr >= segment.p_vaddr &&
             part.p_vaddr + part.p_memsz <= segment.p_vaddr + segment.p_memsz;
    });
  };
  for (const auto& segment : segments) {
    const Address address = module.bias + segment.p_vaddr;
    if (segment.p_type == PT_LOAD) {
      if (module.size == 0) module.start = address;
      module.size = address + segment.p_memsz - module.start;
    } else if (segment.p_type == PT_NOTE && module.build_id.empty() && is_in_memory(segment)) {
      module.build_id = build_id_in({reinterpret_cast<const char*>(address), segment.p_memsz},
                                    segment.p_align == 8 ? 8 : 4);
    }
  }
  return module;
}

/// Returns the absolute path of the file that is mapped at `address`, or an empty string. The
/// loader's name for a module won't do, as it may be relative to an earlier working directory.
std::string path_mapped_at(Address address) {
  const std::string maps = read_file("/proc/self/maps");
  for (const std::string_view line : split(maps, '\n')) {
    Address start = 0;
    Address end = 0;
    const char* dash = std::from_chars(line.begin(), line.end(), start, 16).ptr;
    if (dash != line.end()) std::from_chars(dash + 1, line.end(), end, 16);
    if (address < start || address >= end) continue;
    return std::string(line.substr(std::min(line.find('/'), line.size())));
  }
  return {};
}

bool overlap(const Module& one, const Module& other) {
  return one.holds(other.start) || other.holds(one.start);
}

/// Without a build id, this can be wrongly true for a library that was rebuilt and loaded again.
bool are_the_same(const Module& one, const Module& other) {
  return one.start == other.start && one.size == other.size && one.name == other.name &&
         one.build_id == other.build_id;
}

}  // namespace

ModuleFile Module::file() const {
  ModuleFile file{.path = path_mapped_at(start), .build_id = build_id};
  constexpr std::string_view replaced = " (deleted)";
  if (file.path.empty()) {
    file.path = name;
  } else if (file.path.ends_with(replaced)) {
    file.path.resize(file.path.size() - replaced.size());
  } else if (struct stat status{}; build_id.empty() && stat(file.path.c_str(), &status) == 0) {
    file.stamp = std::to_string(status.st_size) + ':' + std::to_string(status.st_mtim.tv_sec);
  }
  return file;
}

std::string Module::symbol_at(Address address) const {
  const ElfImage image(bias, segments);
  for (const ElfImage::Symbol& symbol : image.symbols()) {
    if (ElfImage::defines_function(symbol) && address - image.address_of(symbol) < symbol.st_size)
      return image.name_of(symbol);
  }
  return {};
}

bool Modules::refresh(ModuleChanges changes) {
  const size_t kept = changes.unloads == changes_.unloads ? modules_.size() : 0;
  std::vector<Module> added;
  std::map<Address, size_t> starts;
  size_t count = 0;
  bool has_read_all = true;
  for_each_module([&](const dl_phdr_info& module) {
    if (count++ < kept) return true;
    try {
      starts[added.emplace_back(describe(module)).start] = count - 1;
    } catch (const std::bad_alloc&) {
      has_read_all = false;
    }
    return has_read_all;
  });
  if (!has_read_all) throw std::bad_alloc();
  if (count > modules_.capacity()) modules_.reserve(2 * count);

  const auto is_among_added = [&](const Module& earlier) {
    const auto found = starts.find(earlier.start);
    return found != starts.end() && are_the_same(added[found->second - kept], earlier);
  };
  for (const Module& earlier : std::span(modules_).subspan(kept)) {
    if (!is_among_added(earlier)) unloaded_.push_back(earlier);
  }
  bool is_reused = false;
  std::erase_if(unloaded_, [&](const Module& earlier) {
    if (std::ranges::none_of(added, [&](auto& each) { return overlap(each, earlier); }))
      return false;
    // The same library loaded again at the same address is harmless, but only a build id proves
    // that it is the same.
    is_reused |= earlier.build_id.empty() || !is_among_added(earlier);
    return true;
  });

  modules_.resize(kept);
  std::ranges::move(added, std::back_inserter(modules_));
  if (kept == 0) by_start_.clear();
  by_start_.merge(starts);
  changes_ = changes;
  return is_reused;
}

const Module* Modules::around(Address address) const noexcept {
  const auto above = by_start_.upper_bound(address);
  if (above == by_start_.begin()) return nullptr;
  const Module& module = modules_[std::prev(above)->second];
  return module.holds(address) ? &module : nullptr;
}

}  // namespace spillway
