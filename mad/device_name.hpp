// The name of a VF's device in its guests.
#pragma once

#include <string_view>

namespace madtun {

inline constexpr const char* kDefaultDeviceName = "madtun0";

// The name is used as a file name and as a command argument. libibumad allows 19 characters.
constexpr bool is_device_name(std::string_view name) {
  constexpr std::string_view kCharacters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  return !name.empty() && name.size() <= 19 && name.front() != '.' && name.front() != '-' &&
         name.find_first_not_of(kCharacters) == name.npos;
}

}  // namespace madtun
