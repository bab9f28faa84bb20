// An exception with a machine-readable code.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace madtun {

// The codes are public, and must not be renamed. docs/reference/commands.md defines them.
struct Failure : std::runtime_error {
  static constexpr const char* kExists = "exists";
  static constexpr const char* kNotFound = "not_found";
  static constexpr const char* kDefinedInFile = "defined_in_file";
  static constexpr const char* kSetAside = "set_aside";
  static constexpr const char* kNotActive = "not_active";
  static constexpr const char* kInvalid = "invalid";
  static constexpr const char* kUsage = "usage";
  static constexpr const char* kPermissionDenied = "permission_denied";
  static constexpr const char* kNotRunning = "not_running";
  static constexpr const char* kNoAnswer = "no_answer";
  static constexpr const char* kBusy = "busy";
  static constexpr const char* kUnsupported = "unsupported";
  static constexpr const char* kFailed = "failed";

  Failure(std::string_view failure_code, const std::string& message)
      : std::runtime_error(message), code(failure_code) {}
  // Converts any exception. The default code is kFailed.
  static Failure from_exception(const std::exception& error);

  std::string code;
};

}  // namespace madtun
