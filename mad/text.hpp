// Formatting and parsing of identifiers. Each has one output format; all common formats are parsed.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "mad/ids.hpp"

namespace madtun {

std::string format_hex(uint64_t value, int digits);  // With 0x.
std::string to_hex(Bytes bytes);
std::string to_string(Guid guid);
std::string to_string(Tid tid);
std::string to_string(Pkey pkey);
std::string to_string(const Gid& gid);  // An IPv4-mapped GID prints as the IPv4 address.

std::string to_lower_case(std::string_view text);

// Decimal, or hexadecimal after 0x.
std::optional<uint64_t> parse_number(std::string_view text);
// 0x0002c903aa000001, bare hex, 0002:c903:aa00:0001 or eight colon-separated bytes.
std::optional<Guid> parse_guid(std::string_view text);
// An IPv6 or IPv4 address.
std::optional<Gid> parse_gid(std::string_view text);
// Pairs of hex digits; white space and colons between them are ignored.
std::optional<std::vector<uint8_t>> parse_hex(std::string_view text);

}  // namespace madtun
