#include <boost/algorithm/string/replace.hpp>

#include <algorithm>
#include <cctype>

#include "cli/guest_process.hpp"

namespace madtun {
namespace {

std::string quote_for_shell(const std::string& text) {
  const auto is_literal = [](unsigned char character) {
    return std::isalnum(character) != 0 ||
           std::string_view("/:,._+=-").contains(static_cast<char>(character));
  };
  if (std::ranges::all_of(text, is_literal)) return text;
  return "'" + boost::replace_all_copy(text, "'", R"('\'')") + "'";
}

}  // namespace

int run_env(const Invocation& invocation) {
  const std::vector<VfDetails> vfs = get_running_vfs(invocation, invocation.operands.front());
  std::ranges::for_each(vfs, warn_unless_active);
  const Environment environment = make_guest_environment(vfs);
  if (invocation.print_json_if_requested(environment)) return 0;
  const bool is_unquoted = invocation.has_option("unquoted");
  std::string output;
  for (const auto& [name, value] : environment) {
    if (is_unquoted && value.contains('\n'))
      throw std::runtime_error("the value of " + name + " has a newline, and so needs quotes");
    output += std::format("export {}={}\n", name, is_unquoted ? value : quote_for_shell(value));
  }
  std::print("{}", output);
  return 0;
}

}  // namespace madtun
