// Makes text from a file, a command line or a guest safe to write to a terminal or a log.
#pragma once

#include <string>
#include <string_view>

namespace madtun {

// Writes each byte of a control character as \xNN. The control characters are those
// of ASCII and, in UTF-8, U+0080 to U+009F, which terminals obey too. Other scripts stay readable.
inline std::string escape_control_characters(std::string_view text, bool keep_tabs = false) {
  const auto is_c1_at = [&](size_t index) {
    return index + 1 < text.size() && text[index] == '\xc2' && (text[index + 1] & 0xe0) == 0x80;
  };
  std::string result;
  for (size_t index = 0; index < text.size(); ++index) {
    const auto byte = static_cast<unsigned char>(text[index]);
    if ((byte < ' ' && (byte != '\t' || !keep_tabs)) || byte == 0x7f || is_c1_at(index) ||
        (index > 0 && is_c1_at(index - 1))) {
      constexpr std::string_view kDigits = "0123456789abcdef";
      result += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 0xf]};
    } else {
      result += text[index];
    }
  }
  return result;
}

}  // namespace madtun
