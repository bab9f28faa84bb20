// Full-screen terminal output through ncurses, whose macros this header does not expose.
#pragma once

#include <chrono>
#include <string>

namespace madtun {

class Screen {
 public:
  enum class Key { none, quit, up, down, page_up, page_down, home, end, left, right, reverse };
  enum class Style { plain, bold, inverse };

  // Whether stdin and stdout are terminals, of a type that supports cursor addressing.
  static bool is_supported();

  Screen();
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen();

  int get_width() const;
  int get_height() const;
  bool has_unicode() const;

  void start_frame();
  // `text` is UTF-8 with one cell per character, and is clipped to the screen.
  void draw_text(int line, int column, const std::string& text, Style style = Style::plain);
  void show_frame();

  // Returns Key::none on a timeout, a resize or an unbound key.
  Key wait_for_key(std::chrono::milliseconds timeout);
};

// Returns the width in cells of UTF-8 text with one cell per character.
int get_text_width(const std::string& text);

}  // namespace madtun
