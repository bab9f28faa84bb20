// The files in state_dir whose last write failed, for `doctor` and the metrics. Thread-safe, and
// never blocks on I/O.
#pragma once

#include <string>
#include <vector>

namespace madtun {

// Records the result of the last write of `file_name`. An empty `message` means success.
void set_write_error(const std::string& file_name, const std::string& message);
std::vector<std::string> list_write_errors();

}  // namespace madtun
