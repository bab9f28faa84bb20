// Command-line options, and the parsers of their values.
#pragma once

#include <any>
#include <functional>
#include <string>

#include "control/peer_address.hpp"
#include "mad/time.hpp"

namespace madtun {

// Converts `text`, the value of the option or operand `name`, or calls throw_invalid_value().
using OptionParser = std::function<std::any(const std::string& name, const std::string& text)>;

struct Option {
  std::string name;        // A short name follows a comma, as in "count,c".
  std::string value_name;  // For the help and the completion. Empty for a flag.
  std::string help;
  OptionParser parse;         // Null if the command uses the text.
  std::string default_value;  // Printed in the help, and input for `parse`. May be empty.

  std::string get_long_name() const { return name.substr(0, name.find(',')); }
};

// Throws a UsageError with the option or operand `name`, its value and the expected form.
[[noreturn]] void throw_invalid_value(const std::string& name, const std::string& text,
                                      const std::string& expected);

// The parser returns a uint64_t. The text is decimal, or hexadecimal after 0x.
OptionParser make_number_parser(uint64_t minimum = 1, uint64_t maximum = UINT64_MAX);
// The parser returns a Duration. The text is a number, which may have a fraction, of seconds or of
// the unit s, m, h or d that follows it.
OptionParser make_duration_parser(Duration minimum = {}, Duration maximum = 24h);
Gid parse_gid_argument(const std::string& name, const std::string& text);
// Accepts a LID, a GUID or a GID.
PeerAddress parse_peer_argument(const std::string& name, const std::string& text);

}  // namespace madtun
