#include "config/owner.hpp"

#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stdexcept>
#include <vector>

#include "mad/text.hpp"
#include "os/fd.hpp"

namespace madtun {
namespace {

constexpr size_t kMaxEntrySize = size_t{16} << 20;  // A group's entry lists all its members.

template <class Entry, class Lookup>
uint32_t resolve_id(const std::string& name, const std::string& kind, Lookup lookup,
                    uint32_t Entry::* id) {
  if (name.empty()) throw std::runtime_error("is not valid");
  if (name.find_first_not_of("0123456789") == std::string::npos) {
    const uint64_t number = parse_number(name).value_or(UINT64_MAX);
    if (number >= UINT32_MAX) throw std::runtime_error("is out of range");
    return static_cast<uint32_t>(number);
  }
  for (std::vector<char> buffer(4096);; buffer.resize(buffer.size() * 4)) {
    Entry entry{};
    Entry* result = nullptr;
    const int error = lookup(name.c_str(), &entry, buffer.data(), buffer.size(), &result);
    if (result != nullptr) return entry.*id;
    if (error != ERANGE || buffer.size() >= kMaxEntrySize) {
      throw std::runtime_error("has an unknown " + kind);
    }
  }
}

}  // namespace

Owner resolve_owner(const std::string& text) {
  Owner owner{.text = text};
  const size_t colon = text.find(':');
  if (colon != 0)
    owner.user = resolve_id(text.substr(0, colon), "user", getpwnam_r, &passwd::pw_uid);
  if (colon != std::string::npos) {
    owner.group = resolve_id(text.substr(colon + 1), "group", getgrnam_r, &group::gr_gid);
  }
  return owner;
}

std::string get_user_name(uid_t user) {
  std::vector<char> buffer(65536);
  passwd entry{};
  passwd* result = nullptr;
  getpwuid_r(user, &entry, buffer.data(), buffer.size(), &result);
  return result != nullptr ? result->pw_name : "";
}

// Permission to chown depends on capabilities and user namespaces, so this tests it on a memfd.
std::expected<void, std::string> check_can_chown(const Owner& owner) {
  if (owner.text.empty()) return {};
  const Fd probe_file(memfd_create("owner", MFD_CLOEXEC), "memfd_create");
  if (fchown(probe_file.get(), owner.user.value_or(geteuid()), owner.group.value_or(getegid())) ==
      0) {
    return {};
  }
  return std::unexpected("madtund cannot chown a socket to \"" + owner.text +
                         "\"; it needs CAP_CHOWN, or for a group to be a member of it");
}

void set_socket_owner(const std::string& path, const Owner& owner) {
  const uid_t user = owner.user.value_or(geteuid());
  const gid_t group = owner.group.value_or(getegid());
  const mode_t mode = owner.group ? 0660 : 0600;
  const char* const name = path.c_str();
  struct stat status{};
  if (lstat(name, &status) == 0 && status.st_uid == user && status.st_gid == group &&
      status.st_mode == (S_IFSOCK | mode)) {
    return;
  }
  // Only a file's owner may change its mode. Symlinks are not followed, since a container may share
  // the directory.
  if (lchown(name, geteuid(), getegid()) < 0 ||
      fchmodat(AT_FDCWD, name, mode, AT_SYMLINK_NOFOLLOW) < 0 || lchown(name, user, group) < 0) {
    throw_errno("cannot set the owner of " + path);
  }
}

}  // namespace madtun
