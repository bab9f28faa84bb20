#include "mad/text.hpp"

#include <arpa/inet.h>
#include <boost/algorithm/string/case_conv.hpp>

#include <algorithm>
#include <charconv>
#include <cinttypes>
#include <cstdio>

#include "mad/rdma_cm.hpp"

namespace madtun {
namespace {

std::optional<uint64_t> parse_digits(std::string_view text, int base) {
  uint64_t value = 0;
  const char* const end = text.data() + text.size();
  const auto [parse_end, error] = std::from_chars(text.data(), end, value, base);
  if (error != std::errc() || parse_end != end) return std::nullopt;
  return value;
}

bool strip_0x(std::string_view& text) {
  const bool has_prefix = text.starts_with("0x") || text.starts_with("0X");
  if (has_prefix) text.remove_prefix(2);
  return has_prefix;
}

}  // namespace

std::string format_hex(uint64_t value, int digits) {
  std::array<char, 24> text{};
  snprintf(text.data(), text.size(), "0x%0*" PRIx64, digits, value);
  return text.data();
}

std::string to_hex(Bytes bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const uint8_t byte : bytes) text += {kDigits[byte >> 4], kDigits[byte & 0xf]};
  return text;
}

std::string to_string(Guid guid) { return format_hex(guid.value(), 16); }
std::string to_string(Tid tid) { return format_hex(tid.value(), 16); }
std::string to_string(Pkey pkey) { return format_hex(pkey.value(), 4); }

std::string to_string(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (is_ipv4(gid)) {
    return inet_ntop(AF_INET, to_bytes(gid).last(4).data(), text.data(), text.size());
  }
  return inet_ntop(AF_INET6, &gid, text.data(), text.size());
}

std::string to_lower_case(std::string_view text) {
  return boost::to_lower_copy(std::string(text), std::locale::classic());
}

std::optional<uint64_t> parse_number(std::string_view text) {
  const int base = strip_0x(text) ? 16 : 10;
  return parse_digits(text, base);
}

std::optional<Guid> parse_guid(std::string_view text) {
  const bool has_prefix = strip_0x(text);
  const size_t group_count = std::ranges::count(text, ':') + 1;
  // Leading zeros may be omitted only after the 0x prefix.
  const bool is_valid_format =
      group_count == 1 ? has_prefix || text.size() == 16 : group_count == 4 || group_count == 8;
  if (!is_valid_format) return std::nullopt;
  const size_t digits = 16 / group_count;
  uint64_t value = 0;
  for (size_t group = 0; group < group_count; ++group) {
    const std::string_view field = text.substr(0, text.find(':'));
    const auto part = parse_digits(field, 16);
    if (!part || field.size() > digits) return std::nullopt;
    value |= *part << (4 * digits * (group_count - 1 - group));
    text.remove_prefix(std::min(field.size() + 1, text.size()));
  }
  return Guid(value);
}

std::optional<Gid> parse_gid(std::string_view text) {
  const std::string terminated(text);
  if (terminated.contains('\0')) return std::nullopt;
  if (Be32 ipv4; inet_pton(AF_INET, terminated.c_str(), &ipv4) == 1) return make_ipv4_gid(ipv4);
  if (Gid gid; inet_pton(AF_INET6, terminated.c_str(), &gid) == 1) return gid;
  return std::nullopt;
}

std::optional<std::vector<uint8_t>> parse_hex(std::string_view text) {
  strip_0x(text);
  std::vector<uint8_t> bytes;
  for (size_t index = 0; (index = text.find_first_not_of(" \t\r\n:", index)) != text.npos;
       index += 2) {
    const auto byte = parse_digits(text.substr(index, 2), 16);
    if (!byte || index + 2 > text.size()) return std::nullopt;
    bytes.push_back(static_cast<uint8_t>(*byte));
  }
  return bytes;
}

}  // namespace madtun
