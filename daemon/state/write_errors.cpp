#include "daemon/state/write_errors.hpp"

#include <map>
#include <mutex>
#include <ranges>

namespace madtun {
namespace {

std::mutex write_errors_mutex;
std::map<std::string, std::string> write_errors;  // By file name.

}  // namespace

void set_write_error(const std::string& file_name, const std::string& message) {
  const std::scoped_lock lock(write_errors_mutex);
  if (message.empty()) {
    write_errors.erase(file_name);
  } else {
    write_errors[file_name] = message;
  }
}

std::vector<std::string> list_write_errors() {
  const std::scoped_lock lock(write_errors_mutex);
  return write_errors | std::views::values | std::ranges::to<std::vector>();
}

}  // namespace madtun
