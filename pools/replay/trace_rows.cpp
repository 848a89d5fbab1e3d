#include "pools/replay/trace_rows.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <unordered_map>
#include <vector>

namespace spillway {
namespace {

/// Returns the cell's number, or 0 unless the whole cell is a number.
std::uint64_t number_in(std::string_view cell, int base) noexcept {
  std::uint64_t number = 0;
  const char* end = std::to_address(cell.end());
  const auto read = std::from_chars(std::to_address(cell.begin()), end, number, base);
  return read.ptr == end ? number : 0;
}

std::optional<TraceRow> usual_row(std::string_view line, std::uint64_t number) noexcept {
  if (line.find('"') != std::string_view::npos) return std::nullopt;
  std::array<std::string_view, 5> cells;
  for (std::string_view& cell : cells) {
    const size_t comma = line.find(',');
    if (comma == std::string_view::npos) return std::nullopt;
    cell = line.substr(0, comma);
    line.remove_prefix(comma + 1);
  }
  const auto& [thread, time, action, pointer, size] = cells;
  const bool is_a_stream =
      !line.empty() && line.find_first_not_of("0123456789abcdefx") == std::string_view::npos;
  if (!is_a_stream || !pointer.starts_with("0x") || (action != "allocate" && action != "free")) {
    return std::nullopt;
  }
  const std::uint64_t address = number_in(pointer.substr(2), 16);
  const std::uint64_t bytes = number_in(size, 10);
  if (address == 0 || bytes == 0 || bytes > sizing::largest_request) return std::nullopt;
  return TraceRow{address, action == "free" ? 0 : bytes, number};
}

}  // namespace

size_t read_usual_rows(std::string_view& text, std::uint64_t first_line,
                       std::span<TraceRow> rows) noexcept {
  size_t count = 0;
  for (; count < rows.size(); ++count) {
    const size_t end = text.find('\n');
    if (end == std::string_view::npos) break;
    const std::optional<TraceRow> row = usual_row(text.substr(0, end), first_line + count);
    if (!row) break;
    rows[count] = *row;
    text.remove_prefix(end + 1);
  }
  return count;
}

Pairing pair_rows(std::span<const TraceRow> rows, Step* steps) {
  // A live block: the row that allocated it, and its slot.
  using Live = std::pair<const TraceRow*, std::uint64_t>;
  std::unordered_map<std::uint64_t, Live> live;
  std::vector<std::uint64_t> vacant;
  std::uint64_t live_bytes = 0;
  Pairing result;
  for (const TraceRow& row : rows) {
    const auto found = live.find(row.pointer);
    if (row.bytes > 0 && found != live.end()) return {.before = *found->second.first, .again = row};
    if (row.bytes > 0) {
      if (vacant.empty()) vacant.push_back(live.size());
      live[row.pointer] = {&row, vacant.back()};
      steps[result.steps++] = {vacant.back(), row.bytes};
      vacant.pop_back();
      live_bytes += row.bytes;
      result.peak_live =
          std::max(result.peak_live, live_bytes < row.bytes ? unlimited : live_bytes);
    } else if (found != live.end()) {
      const auto [allocation, slot] = found->second;
      steps[result.steps++] = {slot, 0};
      vacant.push_back(slot);
      live_bytes -= allocation->bytes;
      live.erase(found);
    } else if (result.stray_frees++ == 0) {
      result.first_stray_line = row.line;
    }
  }
  std::vector<Live> rest;
  rest.reserve(live.size());
  for (const auto& [pointer, each] : live) rest.push_back(each);
  std::ranges::sort(rest);
  for (const auto& [allocation, slot] : rest) steps[result.steps++] = {slot, 0};
  return result;
}

}  // namespace spillway
