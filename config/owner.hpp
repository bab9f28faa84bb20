// The user and group that may connect to a socket, besides root.
#pragma once

#include <sys/types.h>

#include <expected>
#include <optional>
#include <string>

namespace madtun {

struct Owner {
  std::string text;  // As configured. Empty means only the service's user.
  std::optional<uid_t> user;
  std::optional<gid_t> group;

  bool operator==(const Owner&) const = default;
};

// Parses "user", "user:group" or ":group", by name or number. A name lookup can block. The text of
// an exception, such as "has an unknown user", follows the value in an error message.
Owner resolve_owner(const std::string& text);

// Returns the user's name, or an empty string if it has none. The lookup can block.
std::string get_user_name(uid_t user);

// Fails, with the reason, if this process cannot chown a file to `owner`.
std::expected<void, std::string> check_can_chown(const Owner& owner);

// Sets the socket's owner, and its mode: 0600, or 0660 if the owner names a group.
void set_socket_owner(const std::string& path, const Owner& owner);

}  // namespace madtun
