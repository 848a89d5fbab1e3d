#include "report/stacks/elf_image.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "report/base/text.h"

namespace spillway {
namespace {

#if defined(__x86_64__)
constexpr std::array binding_types{R_X86_64_JUMP_SLOT, R_X86_64_GLOB_DAT, R_X86_64_64};
#else
constexpr std::array binding_types{R_AARCH64_JUMP_SLOT, R_AARCH64_GLOB_DAT, R_AARCH64_ABS64};
#endif

size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

/// A view of a DT_GNU_HASH table. Each bucket holds the index of the first symbol of a chain, and
/// the symbols of a chain are consecutive in the symbol table.
class GnuHash {
 public:
  explicit GnuHash(const void* address) {
    const auto* table = static_cast<const std::uint32_t*>(address);
    const size_t filter_words = table[2] * sizeof(Address) / sizeof *table;
    buckets_ = {table + 4 + filter_words, table[0]};
    first_hashed_ = table[1];
  }

  /// ELF doesn't record the length of the dynamic symbol table, but the last chain ends at the
  /// table's last symbol.
  size_t count_symbols() const {
    return buckets_.empty() ? 0 : end_of_chain(std::ranges::max(buckets_));
  }

  /// Returns the symbols in the bucket of `name`. The caller compares their names.
  std::span<const ElfImage::Symbol> chain_of(std::string_view name,
                                             const ElfImage::Symbol* symbols) const {
    if (buckets_.empty()) return {};
    std::uint32_t hash = 5381;
    for (const unsigned char letter : name) hash = hash * 33 + letter;
    const std::uint32_t first = buckets_[hash % buckets_.size()];
    if (first < first_hashed_) return {};
    return {symbols + first, symbols + end_of_chain(first)};
  }

 private:
  /// Returns the index after the last symbol of the chain that starts at `symbol`, or 0 for an
  /// empty bucket. The low bit of a chain's last hash value is set.
  size_t end_of_chain(std::uint32_t symbol) const {
    if (symbol < first_hashed_) return 0;
    const std::uint32_t* chains = buckets_.data() + buckets_.size();
    while (chains[symbol - first_hashed_] % 2 == 0) ++symbol;
    return size_t{symbol} + 1;
  }

  std::span<const std::uint32_t> buckets_;
  std::uint32_t first_hashed_ = 0;
};

}  // namespace

std::string_view soname_of(const link_map& module) noexcept {
  Address names = 0;
  Address offset = 0;
  for (const auto* entry = module.l_ld; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
    if (entry->d_tag == DT_SONAME) offset = entry->d_un.d_val;
  }
  if (names == 0) return {};
  // The loader may or may not have added the load bias to DT_STRTAB. The string table lies near the
  // dynamic section, so take whichever of the two addresses is closer to that section.
  const auto distance = [dynamic = reinterpret_cast<Address>(module.l_ld)](Address address) {
    return std::min(address - dynamic, dynamic - address);
  };
  if (distance(names + module.l_addr) < distance(names)) names += module.l_addr;
  return reinterpret_cast<const char*>(names + offset);
}

bool is_library(std::string_view name, std::string_view path, std::string_view soname) noexcept {
  return file_name(path).starts_with(name) || soname.starts_with(name);
}

ElfImage::ElfImage(Address bias, std::span<const Segment> segments) noexcept
    : bias_(bias), segments_(segments) {
  const auto dynamic = std::ranges::find(segments, PT_DYNAMIC, &Segment::p_type);
  if (dynamic == segments.end()) return;
  const auto* entries = reinterpret_cast<const ElfW(Dyn)*>(bias + dynamic->p_vaddr);
  size_t count = 0;
  while (entries[count].d_tag != DT_NULL) ++count;
  dynamic_ = {entries, count};
  symbols_ = static_cast<const Symbol*>(table_of(DT_SYMTAB));
  names_ = static_cast<const char*>(table_of(DT_STRTAB));
}

std::string_view ElfImage::soname() const noexcept {
  return names_ != nullptr ? names_ + value_of(DT_SONAME) : "";
}

bool ElfImage::needs(std::string_view library) const noexcept {
  return std::ranges::any_of(dynamic_, [&](const auto& entry) {
    return entry.d_tag == DT_NEEDED && names_ + entry.d_un.d_val == library;
  });
}

std::span<const ElfImage::Symbol> ElfImage::symbols() const noexcept {
  if (const void* table = table_of(DT_GNU_HASH)) {
    return {symbols_, GnuHash(table).count_symbols()};
  }
  const auto* table = static_cast<const std::uint32_t*>(table_of(DT_HASH));
  return {symbols_, table != nullptr ? table[1] : 0};
}

const ElfImage::Symbol* ElfImage::definition_of(const char* name) const noexcept {
  const void* table = table_of(DT_GNU_HASH);
  for (const Symbol& symbol :
       table != nullptr ? GnuHash(table).chain_of(name, symbols_) : symbols()) {
    if (symbol.st_shndx != SHN_UNDEF && std::strcmp(name_of(symbol), name) == 0) return &symbol;
  }
  return nullptr;
}

bool ElfImage::overwrite(const Address& word, Address value) const noexcept {
  const Address page = round_down(reinterpret_cast<Address>(&word), page_size());
  const int protection = protection_of_page(page);
  const auto protect = [&](int flags) {
    // Older linkers put symbols in a page of code, which another thread may be running.
    // NOLINTBEGIN(clang-analyzer-security.MmapWriteExec)
    return (protection & PROT_WRITE) != 0 ||
           mprotect(reinterpret_cast<void*>(page), page_size(), flags) == 0;
    // NOLINTEND(clang-analyzer-security.MmapWriteExec)
  };
  if (!protect(protection | PROT_WRITE)) return false;
  __atomic_store_n(const_cast<Address*>(&word), value, __ATOMIC_RELEASE);
  protect(protection);
  return true;
}

Address ElfImage::value_of(ElfW(Sxword) tag) const noexcept {
  const auto entry = std::ranges::find(dynamic_, tag, &ElfW(Dyn)::d_tag);
  return entry != dynamic_.end() ? entry->d_un.d_val : 0;
}

/// Returns the table that the dynamic entry `tag` points to, or null. The loader adds the load bias
/// to such entries, unless the dynamic section is read-only. So the bias is added here only if the
/// value doesn't already point into the module.
const void* ElfImage::table_of(ElfW(Sxword) tag) const noexcept {
  const Address value = value_of(tag);
  if (value == 0) return nullptr;
  return reinterpret_cast<const void*>(segment_around(value) != nullptr ? value : bias_ + value);
}

const ElfImage::Segment* ElfImage::segment_around(Address address) const noexcept {
  const auto found = std::ranges::find_if(segments_, [&](const Segment& segment) {
    return segment.p_type == PT_LOAD && address - (bias_ + segment.p_vaddr) < segment.p_memsz;
  });
  return found != segments_.end() ? &*found : nullptr;
}

/// Works out from the program headers which protection the loader gave `page`. If two segments
/// share a page, the later one was mapped over the earlier one. After relocation, the loader made
/// every page read-only whose last byte is in the RELRO segment.
int ElfImage::protection_of_page(Address page) const noexcept {
  const Address last_byte = page + page_size() - 1;
  int protection = PROT_READ;
  for (const Segment& segment : segments_) {
    const Address start = bias_ + segment.p_vaddr;
    if (segment.p_type == PT_GNU_RELRO && last_byte - start < segment.p_memsz) return PROT_READ;
    if (segment.p_type != PT_LOAD || start > last_byte) continue;
    protection = PROT_READ | ((segment.p_flags & PF_W) != 0 ? PROT_WRITE : 0) |
                 ((segment.p_flags & PF_X) != 0 ? PROT_EXEC : 0);
  }
  return protection;
}

/// Returns the DT_RELA table without the relative relocations at its start. Those name no symbol,
/// and a large library may have a million of them.
std::span<const ElfImage::Relocation> ElfImage::data_relocations() const noexcept {
  const std::span all(static_cast<const Relocation*>(table_of(DT_RELA)),
                      value_of(DT_RELASZ) / sizeof(Relocation));
  return all.subspan(std::min<size_t>(all.size(), value_of(DT_RELACOUNT)));
}

std::span<const ElfImage::Relocation> ElfImage::call_relocations() const noexcept {
  return {static_cast<const Relocation*>(table_of(DT_JMPREL)),
          value_of(DT_PLTRELSZ) / sizeof(Relocation)};
}

bool ElfImage::is_binding(const Relocation& relocation) noexcept {
  return std::ranges::count(binding_types, ELF64_R_TYPE(relocation.r_info)) > 0 &&
         relocation.r_offset % sizeof(Address) == 0;
}

}  // namespace spillway
