#include "report/modules.h"

#include <algorithm>
#include <cstring>

#include "report/files.h"
#include "report/text.h"

namespace spillway {
namespace {

/// The loader's lock is held during the walk, so `visit` must not throw. False from it ends the
/// walk.
template <class Visit>
void for_each_module(Visit visit) {
  const auto callback = [](dl_phdr_info* module, size_t /*size*/, void* argument) {
    return (*static_cast<Visit*>(argument))(*module) ? 0 : 1;
  };
  dl_iterate_phdr(callback, &visit);
}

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
  Module module{.name = loaded.dlpi_name, .bias = loaded.dlpi_addr};
  const std::span segments(loaded.dlpi_phdr, loaded.dlpi_phnum);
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
    } else if (segment.p_type == PT_DYNAMIC) {
      module.dynamic = reinterpret_cast<const ElfW(Dyn)*>(address);
    } else if (segment.p_type == PT_NOTE && module.build_id.empty() && is_in_memory(segment)) {
      module.build_id = build_id_in({reinterpret_cast<const char*>(address), segment.p_memsz},
                                    segment.p_align == 8 ? 8 : 4);
    }
  }
  return module;
}

/// The loader's name may be relative to a folder that the program has left.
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

/// The table has no length of its own, but the hash table's last chain ends at its last symbol.
size_t symbols_hashed_in(const std::uint32_t* table) {
  const size_t filter_words = table[2] * sizeof(Address) / sizeof *table;
  const std::span buckets(table + 4 + filter_words, table[0]);
  const std::uint32_t first_hashed = table[1];
  std::uint32_t last = buckets.empty() ? 0 : std::ranges::max(buckets);
  if (last < first_hashed) return 0;
  const std::uint32_t* chains = buckets.data() + buckets.size();
  while (chains[last - first_hashed] % 2 == 0) ++last;
  return size_t{last} + 1;
}

bool overlap(const Module& one, const Module& other) {
  return one.holds(other.start) || other.holds(one.start);
}

/// Without a build id, a library that was rebuilt and loaded again may pass for the same.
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
  const ElfW(Sym)* symbols = nullptr;
  const char* names = nullptr;
  size_t count = 0;
  for (const auto* entry = dynamic; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    // The loader has relocated these, unless they are read-only.
    const Address table = holds(entry->d_un.d_ptr) ? entry->d_un.d_ptr : bias + entry->d_un.d_ptr;
    if (entry->d_tag == DT_SYMTAB) symbols = reinterpret_cast<const ElfW(Sym)*>(table);
    if (entry->d_tag == DT_STRTAB) names = reinterpret_cast<const char*>(table);
    if (entry->d_tag == DT_GNU_HASH)
      count = symbols_hashed_in(reinterpret_cast<const std::uint32_t*>(table));
  }
  if (symbols == nullptr || names == nullptr) return {};
  for (const auto& symbol : std::span(symbols, count)) {
    const bool is_function =
        ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF;
    if (is_function && address - bias - symbol.st_value < symbol.st_size)
      return names + symbol.st_name;
  }
  return {};
}

Modules::Change Modules::refresh() {
  std::uint64_t changes = 0;
  bool whole = true;
  std::vector<Module> loaded;
  for_each_module([&](const dl_phdr_info& module) {
    changes = module.dlpi_adds + module.dlpi_subs;
    if (changes == changes_seen_) return false;
    try {
      loaded.push_back(describe(module));
    } catch (const std::bad_alloc&) {
      whole = false;
    }
    return whole;
  });
  if (changes == changes_seen_) return Change::none;
  if (!whole) throw std::bad_alloc();

  const auto any_loaded = [&](auto related, const Module& earlier) {
    return std::ranges::any_of(loaded, [&](const Module& each) { return related(each, earlier); });
  };
  for (const Module& earlier : modules_) {
    if (!any_loaded(are_the_same, earlier)) unloaded_.push_back(earlier);
  }
  bool reused = false;
  std::erase_if(unloaded_, [&](const Module& earlier) {
    if (!any_loaded(overlap, earlier)) return false;
    reused |= earlier.build_id.empty() || !any_loaded(are_the_same, earlier);
    return true;
  });
  std::ranges::sort(loaded, {}, &Module::start);
  modules_ = std::move(loaded);
  changes_seen_ = changes;
  return reused ? Change::addresses_reused : Change::some;
}

const Module* Modules::around(Address address) const noexcept {
  const auto above = std::ranges::upper_bound(modules_, address, {}, &Module::start);
  return above != modules_.begin() && std::prev(above)->holds(address) ? &*std::prev(above)
                                                                       : nullptr;
}

}  // namespace spillway
