// libmadtun-userns.so: reports what fails because `madtun exec` created a user namespace.
//
// That namespace maps only the user's own UID and GID. The kernel then ignores a set-user-ID bit
// without an error, and programs such as cp and rsync ignore the error of a chown.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>

#define MADTUN_HOOK extern "C" __attribute__((visibility("default")))

namespace {

// Async-signal-safe, like the functions that it is called from.
void print_warning(const char* problem) {
  const int saved_errno = errno;
  const auto to_buffer = [](const char* text) {
    return iovec{const_cast<char*>(text), std::strlen(text)};
  };
  const std::array buffers{
      to_buffer("madtun: warning: "), to_buffer(program_invocation_short_name), to_buffer(problem),
      to_buffer(" in the user namespace of madtun exec; use its option --no-namespace\n")};
  [[maybe_unused]] const ssize_t written = writev(STDERR_FILENO, buffers.data(), buffers.size());
  errno = saved_errno;
}

[[gnu::constructor]] void check_set_id_bits() {
  const int saved_errno = errno;
  struct stat program{};
  if (stat("/proc/self/exe", &program) == 0 && (program.st_mode & (S_ISUID | S_ISGID)) != 0) {
    print_warning(" runs without its set-user-ID or set-group-ID privileges");
  }
  errno = saved_errno;
}

// EINVAL means that an ID is not mapped.
int check_chown_result(long result) {
  static constinit std::atomic_flag has_warned;
  if (result < 0 && errno == EINVAL && !has_warned.test_and_set()) {
    print_warning(" cannot give a file another owner or group");
  }
  return static_cast<int>(result);
}

}  // namespace

MADTUN_HOOK int fchownat(int dirfd, const char* path, uid_t uid, gid_t gid, int flags) noexcept {
  return check_chown_result(syscall(SYS_fchownat, dirfd, path, uid, gid, flags));
}

MADTUN_HOOK int fchown(int fd, uid_t uid, gid_t gid) noexcept {
  return check_chown_result(syscall(SYS_fchown, fd, uid, gid));
}

MADTUN_HOOK int chown(const char* path, uid_t uid, gid_t gid) noexcept {
  return check_chown_result(syscall(SYS_fchownat, AT_FDCWD, path, uid, gid, 0));
}

MADTUN_HOOK int lchown(const char* path, uid_t uid, gid_t gid) noexcept {
  return check_chown_result(syscall(SYS_fchownat, AT_FDCWD, path, uid, gid, AT_SYMLINK_NOFOLLOW));
}
