#include "cli/top/screen.hpp"

#include <curses.h>
#include <langinfo.h>
#include <term.h>
#include <unistd.h>

#include <algorithm>
#include <clocale>
#include <map>

#include "mad/lookup.hpp"

namespace madtun {
namespace {

bool is_leading_byte(char byte) { return (byte & 0xc0) != 0x80; }

}  // namespace

int get_text_width(const std::string& text) {
  return static_cast<int>(std::ranges::count_if(text, is_leading_byte));
}

bool Screen::is_supported() {
  int error_code = 0;  // Without this output parameter, setupterm() exits on an error.
  return isatty(STDIN_FILENO) != 0 && isatty(STDOUT_FILENO) != 0 &&
         setupterm(nullptr, STDOUT_FILENO, &error_code) == OK && cursor_address != nullptr;
}

Screen::Screen() {
  std::setlocale(LC_CTYPE, "");
  initscr();
  cbreak();
  noecho();
  keypad(stdscr, true);
  curs_set(0);
}

Screen::~Screen() { endwin(); }

int Screen::get_width() const { return COLS; }
int Screen::get_height() const { return LINES; }
bool Screen::has_unicode() const { return std::string_view(nl_langinfo(CODESET)) == "UTF-8"; }

void Screen::start_frame() { werase(stdscr); }

void Screen::draw_text(int line, int column, const std::string& text, Style style) {
  constexpr attr_t kAttributes[] = {A_NORMAL, A_BOLD, A_REVERSE};
  int remaining_width = get_width() - column;
  const auto end = std::ranges::find_if(text, [&remaining_width](char byte) {
    return is_leading_byte(byte) && remaining_width-- <= 0;
  });
  wattr_set(stdscr, kAttributes[static_cast<size_t>(style)], 0, nullptr);
  mvwaddstr(stdscr, line, column, std::string(text.begin(), end).c_str());
}

void Screen::show_frame() { wrefresh(stdscr); }

Screen::Key Screen::wait_for_key(std::chrono::milliseconds timeout) {
  wtimeout(stdscr, std::max(static_cast<int>(timeout.count()), 0));
  using enum Key;
  // clang-format off
  static const std::map<int, Key> bindings{
      {KEY_UP, up}, {'k', up}, {KEY_DOWN, down}, {'j', down}, {KEY_HOME, home}, {KEY_END, end},
      {KEY_PPAGE, page_up}, {KEY_NPAGE, page_down}, {' ', page_down}, {'q', quit},
      {KEY_LEFT, left}, {'<', left}, {KEY_RIGHT, right}, {'>', right}, {'r', reverse}};
  // clang-format on
  const int key_code = wgetch(stdscr);
  // Once the terminal is closed, every call returns ERR immediately.
  if (key_code == ERR && isatty(STDIN_FILENO) == 0) return quit;
  return get_or_default(bindings, key_code);
}

}  // namespace madtun
