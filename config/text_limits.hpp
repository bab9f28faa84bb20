// Limits on a TOML or JSON text, checked in one pass before parsing.
//
// Both parsers build a tree in which each item takes about a hundred bytes, and both libraries
// recurse through it. So a file well under its size limit could take hundreds of megabytes, or
// overflow the stack. JSON's strings and brackets are written as TOML's are, so one scan serves
// both.
#pragma once

#include <expected>
#include <string>
#include <string_view>

namespace madtun {

inline constexpr size_t kMaxTextDepth = 16;
inline constexpr size_t kMaxTextItems = 200'000;
// The size limit of a control request, and therefore of any stored VF's value.
inline constexpr size_t kMaxStringSize = 65536;

struct TextLimitError {
  size_t line;
  std::string description;
};

// The error describes the first limit that `text` exceeds.
std::expected<void, TextLimitError> check_text_limits(std::string_view text);

}  // namespace madtun
