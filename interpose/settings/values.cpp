#include "interpose/settings/values.h"

#include <algorithm>
#include <array>
#include <csignal>

#include "report/base/text.h"

namespace spillway {
namespace {

/// Parses a decimal number. `text` must contain only digits and points, as `split_quantity`
/// ensures. The result is a long double because that holds any 64-bit integer exactly.
std::optional<long double> parse_decimal(std::string_view text) {
  if (std::ranges::count(text, '.') > 1 || text.empty() || text == ".") return {};
  long double digits = 0;
  long double scale = 1;
  bool after_point = false;
  for (const char digit : text) {
    if (digit == '.') {
      after_point = true;
      continue;
    }
    digits = digits * 10 + (digit - '0');
    if (after_point) scale *= 10;
  }
  return digits / scale;
}

/// Splits text such as "1.5 gib" into its leading number and the unit that follows.
std::pair<std::string_view, std::string_view> split_quantity(std::string_view text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
  return {digits, trimmed(text.substr(digits.size()))};
}

/// Returns the bytes in a lower-case unit such as "k", "mb", "gi" or "gib", or nothing if the unit
/// is unknown.
std::optional<size_t> parse_unit(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgtp").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos) return {};
  if (!rest.empty() && rest != "b" && rest != "i" && rest != "ib") return {};
  return KiB << (10 * power);
}

struct SignalName {
  std::string_view name;
  int number;
};

constexpr std::array<SignalName, 18> usable_signals{{{"hup", SIGHUP},
                                                     {"int", SIGINT},
                                                     {"quit", SIGQUIT},
                                                     {"usr1", SIGUSR1},
                                                     {"usr2", SIGUSR2},
                                                     {"pipe", SIGPIPE},
                                                     {"alrm", SIGALRM},
                                                     {"term", SIGTERM},
                                                     {"cont", SIGCONT},
                                                     {"tstp", SIGTSTP},
                                                     {"urg", SIGURG},
                                                     {"xcpu", SIGXCPU},
                                                     {"xfsz", SIGXFSZ},
                                                     {"vtalrm", SIGVTALRM},
                                                     {"prof", SIGPROF},
                                                     {"winch", SIGWINCH},
                                                     {"io", SIGIO},
                                                     {"pwr", SIGPWR}}};

std::optional<std::uint64_t> signal_number(std::string_view name) {
  if (name.starts_with("sig")) name.remove_prefix(3);
  const auto* const named = std::ranges::find(usable_signals, name, &SignalName::name);
  if (named != usable_signals.end()) return named->number;
  if (name == "rtmin") return SIGRTMIN;
  if (name == "rtmax") return SIGRTMAX;
  if (!name.starts_with("rtmin+")) return whole_number(name);
  const auto offset = whole_number(name.substr(6));
  if (!offset || *offset > NSIG) return {};
  return SIGRTMIN + *offset;
}

}  // namespace

std::optional<Size> parse_size(std::string_view text) {
  const std::optional<Size> size = parse_oversize(text);
  return size && size->percent <= 100 ? size : std::nullopt;
}

std::optional<Size> parse_oversize(std::string_view text) {
  const std::string lower = lower_case(trimmed(text));
  const auto [digits, suffix] = split_quantity(lower);
  const auto number = parse_decimal(digits);
  if (!number) return {};
  if (suffix == "%") {
    if (*number <= 1e6) return Size{.percent = static_cast<double>(*number)};
    return {};
  }
  const auto unit = parse_unit(suffix);
  // Reject a fractional number of bytes, such as "1.5": the user has forgotten the unit.
  if (!unit || (*unit == 1 && !whole_number(digits))) return {};
  const long double bytes = *number * static_cast<long double>(*unit);
  if (bytes <= static_cast<long double>(unlimited)) return Size{static_cast<size_t>(bytes)};
  return {};
}

std::optional<std::chrono::milliseconds> parse_duration(std::string_view text) {
  using namespace std::chrono_literals;
  using Unit = std::pair<std::string_view, std::chrono::milliseconds>;
  constexpr std::array<Unit, 8> units{{{"", 1s},
                                       {"ms", 1ms},
                                       {"s", 1s},
                                       {"sec", 1s},
                                       {"m", 1min},
                                       {"min", 1min},
                                       {"h", 1h},
                                       {"d", 24h}}};
  const std::string lower = lower_case(trimmed(text));
  const auto [digits, suffix] = split_quantity(lower);
  const auto number = parse_decimal(digits);
  const auto* const unit = std::ranges::find(units, suffix, &Unit::first);
  if (!number || unit == units.end()) return {};
  const auto duration =
      std::chrono::round<std::chrono::milliseconds>(std::min(*number, 1e11L) * unit->second);
  if (duration >= 10ms && duration <= 365 * 24h) return duration;
  return {};
}

std::optional<int> parse_signal(std::string_view text) {
  const auto parsed = signal_number(lower_case(trimmed(text)));
  if (!parsed || *parsed > static_cast<std::uint64_t>(SIGRTMAX)) return {};
  const int number = static_cast<int>(*parsed);
  if (number < SIGRTMIN && std::ranges::count(usable_signals, number, &SignalName::number) == 0) {
    return {};
  }
  return number;
}

}  // namespace spillway
