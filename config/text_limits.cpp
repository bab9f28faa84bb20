#include "config/text_limits.hpp"

#include <algorithm>
#include <format>

namespace madtun {
namespace {

// Returns the length, including quotes, of the string at the start of `text`. An unterminated
// string ends at the end of its line or of `text`; the parser reports it later.
size_t get_string_length(std::string_view text) {
  const char quote = text.front();
  const bool is_multiline = text.starts_with(std::string(3, quote));
  const std::string_view delimiter = text.substr(0, is_multiline ? 3 : 1);
  for (size_t offset = delimiter.size(); offset < text.size(); ++offset) {
    if (text[offset] == '\n' && !is_multiline) return offset;
    if (text.substr(offset).starts_with(delimiter)) {
      // A multi-line string may contain quotes directly before its closing delimiter.
      return is_multiline ? std::min(text.find_first_not_of(quote, offset), text.size())
                          : offset + 1;
    }
    if (text[offset] == '\\' && quote == '"') ++offset;
  }
  return text.size();
}

}  // namespace

std::expected<void, TextLimitError> check_text_limits(std::string_view text) {
  // Each component of a dotted key and each open bracket is one nesting level.
  size_t bracket_depth = 0, dot_count = 0, item_count = 0;
  for (size_t offset = 0, length = 1; offset < text.size(); offset += length, length = 1) {
    const auto is_one_of = [&](std::string_view characters) {
      return characters.find(text[offset]) != characters.npos;
    };
    const auto make_error = [&](const std::string& description) {
      return std::unexpected(TextLimitError{
          1 + size_t(std::ranges::count(text.substr(0, offset), '\n')), description});
    };
    if (is_one_of("#")) length = std::min(text.find('\n', offset), text.size()) - offset;
    if (is_one_of("\"'")) {
      length = get_string_length(text.substr(offset));
      if (length > kMaxStringSize)
        return make_error(
            std::format("a string is longer than the limit of {} KiB", kMaxStringSize >> 10));
    }
    if (is_one_of("[{")) ++bracket_depth;
    if (is_one_of("]}") && bracket_depth > 0) --bracket_depth;
    if (is_one_of(".")) ++dot_count;
    if (is_one_of("=,\n")) dot_count = 0;
    if (bracket_depth + dot_count > kMaxTextDepth) {
      return make_error(std::format("nesting depth exceeds the limit of {} levels", kMaxTextDepth));
    }
    if (is_one_of("[{,=.") && ++item_count > kMaxTextItems) {
      return make_error(
          std::format("the item count exceeds the limit of {} keys and values", kMaxTextItems));
    }
  }
  return {};
}

}  // namespace madtun
