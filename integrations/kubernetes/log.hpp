// The driver's log is its standard error, which the kubelet keeps and stamps with the time.
#pragma once

#include <cstdio>
#include <string>

#include "os/printable.hpp"

namespace madtun {

inline void log_line(const std::string& line) {
  std::fprintf(stderr, "%s\n", escape_control_characters(line).c_str());
}

// For a periodic task: logs each distinct error once, and logs the recovery.
class FailureLog {
 public:
  explicit FailureLog(std::string task) : task_(std::move(task)) {}

  // Returns whether `step` succeeded.
  bool attempt(const auto& step) {
    try {
      step();
    } catch (const std::exception& error) {
      if (failure_ != error.what()) log_line(task_ + " failed: " + error.what());
      failure_ = error.what();
      return false;
    }
    if (!failure_.empty()) log_line(task_ + " works again");
    failure_.clear();
    return true;
  }

 private:
  std::string task_, failure_;
};

}  // namespace madtun
