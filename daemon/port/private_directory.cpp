#include "daemon/port/private_directory.hpp"

#include <endian.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "os/fd.hpp"

namespace madtun {
namespace {

constexpr const char* kAclAttribute = "system.posix_acl_access";

// The value of kAclAttribute, for an ACL with one named user.
struct UserAcl {
  posix_acl_xattr_header header;
  std::array<posix_acl_xattr_entry, 5> entries;
};

UserAcl make_user_acl(uid_t user, bool has_group) {
  constexpr uint16_t kRead = ACL_READ | ACL_EXECUTE;
  const auto make_entry = [](uint16_t tag, uint16_t permissions, uint32_t id = UINT32_MAX) {
    return posix_acl_xattr_entry{htole16(tag), htole16(permissions), htole32(id)};
  };
  return {{htole32(POSIX_ACL_XATTR_VERSION)},
          {make_entry(ACL_USER_OBJ, kRead | ACL_WRITE), make_entry(ACL_USER, kRead, user),
           make_entry(ACL_GROUP_OBJ, has_group ? kRead : 0), make_entry(ACL_MASK, kRead),
           make_entry(ACL_OTHER, 0)}};
}

// With an ACL, the group bits are its mask.
mode_t get_directory_mode(const Owner& owner) { return owner.user || owner.group ? 0750 : 0700; }

}  // namespace

void create_private_directory(const std::string& path, const Owner& owner) {
  const char* const name = path.c_str();
  if (mkdir(name, 0700) < 0) throw_errno("cannot create the directory " + path);
  if (lchown(name, geteuid(), owner.group.value_or(getegid())) < 0) {
    throw_errno("cannot set the group of " + path);
  }
  if (owner.user) {
    const UserAcl acl = make_user_acl(*owner.user, owner.group.has_value());
    if (lsetxattr(name, kAclAttribute, &acl, sizeof acl, 0) < 0) {
      throw_errno("cannot set the ACL of " + path);
    }
  } else {
    lremovexattr(name, kAclAttribute);  // It may have inherited one.
  }
  if (chmod(name, get_directory_mode(owner)) < 0) throw_errno("cannot set the mode of " + path);
}

bool is_private_directory(const std::string& path, const Owner& owner) {
  struct stat status{};
  if (lstat(path.c_str(), &status) < 0 || status.st_gid != owner.group.value_or(getegid()) ||
      (status.st_mode & (S_IFMT | ACCESSPERMS)) != (S_IFDIR | get_directory_mode(owner))) {
    return false;
  }
  if (!owner.user) return lgetxattr(path.c_str(), kAclAttribute, nullptr, 0) < 0;
  const UserAcl expected = make_user_acl(*owner.user, owner.group.has_value());
  UserAcl actual{};
  return lgetxattr(path.c_str(), kAclAttribute, &actual, sizeof actual) == sizeof actual &&
         std::memcmp(&actual, &expected, sizeof actual) == 0;
}

}  // namespace madtun
