// The service's log. Writing does not block the caller: if the queue is full, the oldest lines are
// discarded. Audit entries, which must not be lost, bypass the queue; see audit.hpp.
#pragma once

#include <string>
#include <vector>

namespace madtun {

// While an instance exists, lines go to standard error, with priority prefixes if that is the
// journal.
class Logging {
 public:
  Logging();
  Logging(const Logging&) = delete;
  Logging& operator=(const Logging&) = delete;
  ~Logging();
};

void log_info(const std::string& line);
void log_warning(const std::string& line);
// For errors that a guest can cause. Limited to a few lines per minute, for all guests together.
void log_guest_error(const std::string& line);
// Bypasses the queue, and blocks until the line is written. The journal also receives `fields`,
// each of the form "NAME=value".
void log_synchronously(const std::string& line, std::vector<std::string> fields);

}  // namespace madtun
