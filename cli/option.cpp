#include "cli/option.hpp"

#include <charconv>
#include <format>

#include "control/usage.hpp"
#include "mad/text.hpp"
#include "os/program.hpp"

namespace madtun {

void throw_invalid_value(const std::string& name, const std::string& text,
                         const std::string& expected) {
  throw UsageError(name + ": \"" + text + "\" is not valid; expected " + expected);
}

OptionParser make_number_parser(uint64_t minimum, uint64_t maximum) {
  return [=](const std::string& name, const std::string& text) {
    const auto value = parse_number(text);
    if (value && *value >= minimum && *value <= maximum) return *value;
    const std::string limit = maximum == UINT64_MAX ? "up" : std::format("to {}", maximum);
    throw_invalid_value(name, text, std::format("a number from {} {}", minimum, limit));
  };
}

OptionParser make_duration_parser(Duration minimum, Duration maximum) {
  return [min_seconds = to_seconds(minimum), max_seconds = to_seconds(maximum)](
             const std::string& name, const std::string& text) {
    constexpr std::pair<std::string_view, double> kUnits[] = {
        {"", 1}, {"s", 1}, {"m", 60}, {"h", 3600}, {"d", 86400}};
    double count = -1;
    const char* const end = text.data() + text.size();
    const std::string_view suffix(std::from_chars(text.data(), end, count).ptr, end);
    for (const auto& [unit, unit_seconds] : kUnits) {
      const double seconds = count * unit_seconds;
      if (suffix == unit && seconds >= min_seconds && seconds <= max_seconds)
        return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
    }
    throw_invalid_value(name, text,
                        std::format("seconds, from {} to {:.0f}, or a number and s, m, h or d",
                                    min_seconds, max_seconds));
  };
}

Gid parse_gid_argument(const std::string& name, const std::string& text) {
  if (const auto gid = parse_gid(text)) return *gid;
  throw_invalid_value(name, text, "a GID such as fe80::2:c903:0:401, or an IP address");
}

// A short number is a LID, although it could be a GUID without its leading zeros. Eight
// colon-separated bytes are a GUID, although they are also a valid IPv6 address.
PeerAddress parse_peer_argument(const std::string& name, const std::string& text) {
  constexpr size_t kGuidDigits = 16;
  const auto number = parse_number(text);
  if (number && *number <= UINT16_MAX && text.size() < kGuidDigits) {
    const Lid lid(static_cast<uint16_t>(*number));
    if (is_unicast(lid)) return {.lid = lid};
  } else if (const auto guid = parse_guid(text)) {
    if (*guid) return {.guid = guid};
  } else if (const auto gid = parse_gid(text); gid && gid->guid && !gid->is_multicast()) {
    return {.gid = gid};
  }
  throw_invalid_value(
      name, text, "a port's LID, GUID or GID, such as 4, 0x0002c90300000401 or fe80::2:c903:0:401");
}

}  // namespace madtun
