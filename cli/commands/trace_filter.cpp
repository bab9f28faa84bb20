// Builds a TraceFilter from the options of `madtun trace`.
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>

#include "cli/commands/trace.hpp"
#include "cli/described_mad.hpp"
#include "cli/trace/sources.hpp"
#include "config/value.hpp"
#include "mad/names.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

std::vector<std::string> split_option(const Invocation& invocation, const std::string& option) {
  std::vector<std::string> items;
  if (invocation.has_option(option))
    boost::split(items, invocation.get_text(option), boost::is_any_of(","));
  return items;
}

void check_reason(const std::string& text) {
  constexpr std::string_view kReasons[] = {
#define REASON(name, meaning, remedy) #name,
#include "policy/reasons.def"
#undef REASON
  };
  if (!std::ranges::contains(kReasons, text))
    throw_invalid_value("--reason", text, std::format("one of {}", join_strings(kReasons, ", ")));
}

// Several classes may use one name, each with a different attribute ID. "PortInfo" also matches
// "PortInfoRecord", but not vice versa.
std::vector<AttributeId> find_attributes(const std::string& text, uint8_t only_class) {
  if (const auto number = parse_number(text); number && *number <= UINT16_MAX)
    return {{0, static_cast<uint16_t>(*number)}};
  std::vector<uint8_t> classes{UMAD_CLASS_SUBN_ADM, UMAD_CLASS_SUBN_LID_ROUTED,
                               UMAD_CLASS_PERF_MGMT, UMAD_CLASS_CM};
  if (to_lower_case(text).ends_with("record")) classes = {UMAD_CLASS_SUBN_ADM};
  if (only_class != 0) classes = {only_class};
  std::vector<AttributeId> matches;
  for (const uint8_t mgmt_class : classes) {
    for (uint16_t id = 0; id <= UINT8_MAX; ++id) {
      const char* const candidate = find_attribute_name(mgmt_class, id);
      if (candidate == nullptr || normalize_name(candidate) != normalize_name(text)) continue;
      if (find_attribute_name(0, id) != nullptr) return {{0, id}};  // Common to all classes.
      matches.push_back({mgmt_class, id});
    }
  }
  if (matches.empty()) {
    throw_invalid_value("--attribute", text,
                        only_class != 0
                            ? "a number, or the name of an attribute of that class"
                            : "a name such as PathRecord, PortInfo or REQ, or a number");
  }
  return matches;
}

}  // namespace

TraceFilter make_trace_filter(const Invocation& invocation) {
  const std::optional<uint8_t> mgmt_class = parse_class(invocation.get_text("class"));
  if (invocation.has_option("class") && !mgmt_class) {
    throw_invalid_value("--class", invocation.get_text("class"),
                        "smp, sa, pma, cm or a number such as 0x32");
  }
  TraceFilter filter{.vf = invocation.get_text("vf"),
                     .class_ = mgmt_class.value_or(0),
                     .drops = invocation.has_option("drops") || invocation.has_option("reason"),
                     .own = invocation.has_option("own"),
                     .reasons = split_option(invocation, "reason")};
  std::ranges::for_each(filter.reasons, check_reason);
  for (const std::string& text : split_option(invocation, "attribute"))
    filter.attributes.append_range(find_attributes(text, filter.class_));
  if (invocation.has_option("peer")) filter.peer = invocation.get_value<PeerAddress>("peer");
  filter.pid = static_cast<uint32_t>(invocation.get_value("pid"));
  if (invocation.has_option("tid")) filter.tid = Tid(invocation.get_value("tid"));
  filter.connection = CommId(static_cast<uint32_t>(invocation.get_value("connection")));
  if (invocation.has_option("since"))
    filter.since_us = get_unix_time_us() - invocation.get_value<Duration>("since") / 1us;
  return filter;
}

}  // namespace madtun
