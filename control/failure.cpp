#include "control/failure.hpp"

#include <system_error>

namespace madtun {

Failure Failure::from_exception(const std::exception& error) {
  if (const auto* const failure = dynamic_cast<const Failure*>(&error)) return *failure;
  const auto* const system_error_ptr = dynamic_cast<const std::system_error*>(&error);
  const bool is_denied =
      system_error_ptr != nullptr && system_error_ptr->code() == std::errc::permission_denied;
  return {is_denied ? kPermissionDenied : kFailed, error.what()};
}

}  // namespace madtun
