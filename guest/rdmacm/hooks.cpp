// libmadtun-rdmacm.so: hooks for the C library functions through which librdmacm calls the kernel.
//
// This library is loaded into every program that runs as a VF. So for any other file, a hook costs
// one comparison or one table lookup, takes no lock, and is as async-signal-safe as the function
// that it replaces. Several hooks are cancellation points, so no hook may require cleanup.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <pthread.h>
#include <rdma/rdma_netlink.h>
#include <semaphore.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdarg>
#include <cstring>
#include <string_view>

#include "guest/rdmacm/interface_list.hpp"
#include "guest/rdmacm/process.hpp"

#define MADTUN_HOOK extern "C" __attribute__((visibility("default")))

namespace madtun::rdmacm {
namespace {

// The next definition of a hooked function (RTLD_NEXT). An old C library may lack it, while a
// program that probes for it still finds the hook. `fallback` is used in that case.
template <class Function>
class NextFunction {
 public:
  explicit constexpr NextFunction(const char* name, Function* fallback = nullptr)
      : name_(name), fallback_(fallback) {}

  Function* get() {
    if (Function* const cached = function_.load(std::memory_order_relaxed)) return cached;
    auto* const symbol = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name_));
    return function_ = symbol != nullptr ? symbol : fallback_;
  }

 private:
  const char* name_;
  Function* fallback_;
  std::atomic<Function*> function_ = nullptr;
};

template <class Stat>
int syscall_fstat(int fd, Stat* status) {
  return static_cast<int>(syscall(SYS_fstat, fd, status));
}

int syscall_close_range(unsigned first, unsigned last, int flags) {
  return static_cast<int>(syscall(SYS_close_range, first, last, flags));
}

void syscall_closefrom(int first) {
  if (syscall_close_range(std::max(first, 0), UINT_MAX, 0) == 0) return;
  for (long fd = first, end = sysconf(_SC_OPEN_MAX); fd < end; ++fd) syscall(SYS_close, fd);
}

using Open = int(const char*, int, ...);
using OpenAt = int(int, const char*, int, ...);
using Fcntl = int(int, int, ...);

constinit NextFunction<Open> next_open("open"), next_open64("open64");
constinit NextFunction<OpenAt> next_openat("openat"), next_openat64("openat64");
constinit NextFunction<int(const char*, int)> next_open_2("__open_2"), next_open64_2("__open64_2");
constinit NextFunction<int(int, const char*, int)> next_openat_2("__openat_2"),
    next_openat64_2("__openat64_2");
constinit NextFunction<int(int, struct stat*)> next_fstat("fstat", syscall_fstat);
constinit NextFunction<int(int, struct stat64*)> next_fstat64("fstat64", syscall_fstat);
constinit NextFunction<ssize_t(int, const void*, size_t)> next_write("write");
constinit NextFunction<ssize_t(int, const msghdr*, int)> next_sendmsg("sendmsg");
constinit NextFunction<int(int, const sockaddr*, socklen_t)> next_connect("connect");
constinit NextFunction<int(ifaddrs**)> next_getifaddrs("getifaddrs");
constinit NextFunction<void(ifaddrs*)> next_freeifaddrs("freeifaddrs");
constinit NextFunction<int(int)> next_dup("dup"), next_close("close");
constinit NextFunction<int(int, int)> next_dup2("dup2");
constinit NextFunction<int(int, int, int)> next_dup3("dup3");
constinit NextFunction<Fcntl> next_fcntl("fcntl"), next_fcntl64("fcntl64", fcntl);
constinit NextFunction<int(unsigned, unsigned, int)> next_close_range("close_range",
                                                                      syscall_close_range);
constinit NextFunction<void(int)> next_closefrom("closefrom", syscall_closefrom);

// dlsym is not async-signal-safe, so the functions are resolved at load time. Only a call from an
// earlier constructor resolves one lazily.
[[gnu::constructor]] void resolve_next_functions() {
  [](auto&... next) {
    (next.get(), ...);
  }(next_open, next_open64, next_openat, next_openat64, next_open_2, next_open64_2, next_openat_2,
    next_openat64_2, next_fstat, next_fstat64, next_write, next_sendmsg, next_dup, next_close,
    next_dup2, next_dup3, next_fcntl, next_fcntl64, next_close_range, next_closefrom, next_connect,
    next_getifaddrs, next_freeifaddrs);
  dlerror();  // Clears the error of a failed lookup, which the program must not receive.
}

// A null `path` must reach the C library and fail with EFAULT. The headers declare it nonnull, so
// without `volatile` the compiler would remove the check.
bool is_device_path(const char* path) {
  const char* const volatile unchecked = path;
  return unchecked != nullptr && std::strcmp(path, "/dev/infiniband/rdma_cm") == 0;
}

mode_t read_mode_argument(int flags, va_list varargs) {
  const bool has_mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  return has_mode ? va_arg(varargs, mode_t) : 0;
}

// librdmacm requires a character device.
int set_character_device_mode(int result, int fd, auto* status) {
  if (result == 0 && channel_descriptors.find(fd) != ChannelId::none) {
    status->st_mode = S_IFCHR | DEFFILEMODE;
  }
  return result;
}

// librdmacm first queries the device number over netlink. That query makes the kernel load rdma_ucm
// and ib_cm, which registers the CM class if the service is stopped. If the query fails, librdmacm
// accepts any device number.
bool is_chardev_query(const msghdr* message) {
  if (message == nullptr || message->msg_namelen != sizeof(sockaddr_nl)) return false;
  const auto* const destination = static_cast<const sockaddr_nl*>(message->msg_name);
  if (destination == nullptr || destination->nl_family != AF_NETLINK || message->msg_iovlen != 1)
    return false;

  struct {
    nlmsghdr header;
    nlattr attribute;
    char type[sizeof "rdma_cm"];
  } query{};
  if (message->msg_iov->iov_len != sizeof query) return false;
  std::memcpy(&query, message->msg_iov->iov_base, sizeof query);
  return query.header.nlmsg_type == RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET_CHARDEV) &&
         query.attribute.nla_type == RDMA_NLDEV_ATTR_CHARDEV_TYPE &&
         std::memcmp(query.type, "rdma_cm", sizeof query.type) == 0;
}

// If it can, librdmacm obtains source addresses and paths from ibacm, which has only the host's.
bool is_ibacm_address(const sockaddr* address, socklen_t size) {
  if (address == nullptr || size != sizeof(sockaddr_un) || address->sa_family != AF_UNIX)
    return false;
  const auto& field = reinterpret_cast<const sockaddr_un*>(address)->sun_path;
  const std::string_view path(field, strnlen(field, sizeof field));
  return path.ends_with("/run/ibacm.sock") || path.ends_with("/run/ibacm-unix.sock");
}

// In the kernel, a thread continues to wait for an event when another thread closes the channel.
// Programs such as rping rely on that: they exit while a thread still waits, and treat any error as
// fatal.
int wait_for_signal() {
  sem_t semaphore;
  sem_init(&semaphore, 0, 0);
  return sem_wait(&semaphore);  // Unlike pause(), it honours SA_RESTART.
}

ssize_t write_to_channel(int fd, ChannelId channel, const void* data, size_t size) {
  const int saved_errno = errno;
  pthread_testcancel();
  const Bytes command(static_cast<const uint8_t*>(data), size);
  int error = data != nullptr ? write_command(fd, channel, command) : EFAULT;
  while (error == EAGAIN) {
    char byte = 0;
    const bool has_failed = recv(fd, &byte, 1, MSG_PEEK) < 0;
    if (has_failed && channel_descriptors.find(fd) == channel) return -1;
    error = write_command(fd, channel, command);
    if (error == kChannelClosed) return wait_for_signal();
  }
  if (error == 0) {
    errno = saved_errno;
    return static_cast<ssize_t>(size);
  }
  errno = error == kChannelClosed ? EBADF : error;
  return -1;
}

int track_duplicate(int new_fd, int old_fd) {
  if (new_fd >= 0) set_descriptor_channel(new_fd, channel_descriptors.find(old_fd));
  return new_fd;
}

void on_range_closing(unsigned first, unsigned last) {
  const auto end = static_cast<unsigned>(channel_descriptors.get_fd_limit());
  for (unsigned fd = first; fd < end && fd <= last; ++fd)
    set_descriptor_channel(static_cast<int>(fd), ChannelId::none);
}

}  // namespace
}  // namespace madtun::rdmacm

using namespace madtun::rdmacm;

// Each of the four open functions has a variant for _FORTIFY_SOURCE, which has no mode parameter.
#define MADTUN_OPEN_HOOKS(name, parameters, arguments)                                            \
  MADTUN_HOOK int name(parameters, int flags, ...) {                                              \
    va_list varargs;                                                                              \
    va_start(varargs, flags);                                                                     \
    const mode_t mode = read_mode_argument(flags, varargs);                                       \
    va_end(varargs);                                                                              \
    return is_device_path(path) ? open_device(flags) : next_##name.get()(arguments, flags, mode); \
  }                                                                                               \
  MADTUN_HOOK int __##name##_2(parameters, int flags) {                                           \
    return is_device_path(path) ? open_device(flags) : next_##name##_2.get()(arguments, flags);   \
  }
#define MADTUN_PAIR(first, second) first, second

MADTUN_OPEN_HOOKS(open, const char* path, path)
MADTUN_OPEN_HOOKS(open64, const char* path, path)
MADTUN_OPEN_HOOKS(openat, MADTUN_PAIR(int dirfd, const char* path), MADTUN_PAIR(dirfd, path))
MADTUN_OPEN_HOOKS(openat64, MADTUN_PAIR(int dirfd, const char* path), MADTUN_PAIR(dirfd, path))

MADTUN_HOOK int fstat(int fd, struct stat* status) noexcept {
  return set_character_device_mode(next_fstat.get()(fd, status), fd, status);
}

MADTUN_HOOK int fstat64(int fd, struct stat64* status) noexcept {
  return set_character_device_mode(next_fstat64.get()(fd, status), fd, status);
}

// A librdmacm that was built before glibc 2.33 calls these for fstat.
MADTUN_HOOK int __fxstat(int /*version*/, int fd, struct stat* status) { return fstat(fd, status); }

MADTUN_HOOK int __fxstat64(int /*version*/, int fd, struct stat64* status) {
  return fstat64(fd, status);
}

MADTUN_HOOK ssize_t write(int fd, const void* data, size_t size) {
  const ChannelId channel = channel_descriptors.find(fd);
  if (channel == ChannelId::none) return next_write.get()(fd, data, size);
  return write_to_channel(fd, channel, data, size);
}

MADTUN_HOOK ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  if (!is_chardev_query(message)) return next_sendmsg.get()(fd, message, flags);
  errno = EOPNOTSUPP;
  return -1;
}

MADTUN_HOOK int connect(int fd, const sockaddr* address, socklen_t size) {
  if (!is_ibacm_address(address, size)) return next_connect.get()(fd, address, size);
  errno = ECONNREFUSED;
  return -1;
}

MADTUN_HOOK int getifaddrs(ifaddrs** list) noexcept {
  const int result = next_getifaddrs.get()(list);
  if (result == 0) add_vf_addresses(*list);
  return result;
}

MADTUN_HOOK void freeifaddrs(ifaddrs* list) noexcept {
  erase_vf_addresses(list);
  next_freeifaddrs.get()(list);
}

MADTUN_HOOK int dup(int fd) noexcept { return track_duplicate(next_dup.get()(fd), fd); }

MADTUN_HOOK int dup2(int fd, int new_fd) noexcept {
  return track_duplicate(next_dup2.get()(fd, new_fd), fd);
}

MADTUN_HOOK int dup3(int fd, int new_fd, int flags) noexcept {
  return track_duplicate(next_dup3.get()(fd, new_fd, flags), fd);
}

#define MADTUN_FCNTL_HOOK(name)                                                           \
  MADTUN_HOOK int name(int fd, int command, ...) {                                        \
    va_list varargs;                                                                      \
    va_start(varargs, command);                                                           \
    const int result = next_##name.get()(fd, command, va_arg(varargs, void*));            \
    va_end(varargs);                                                                      \
    return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? track_duplicate(result, fd) \
                                                            : result;                     \
  }

MADTUN_FCNTL_HOOK(fcntl)
MADTUN_FCNTL_HOOK(fcntl64)

// The table entry is cleared first, because another thread may reuse the descriptor number as soon
// as it is closed.
MADTUN_HOOK int close(int fd) {
  set_descriptor_channel(fd, ChannelId::none);
  return next_close.get()(fd);
}

MADTUN_HOOK int close_range(unsigned first, unsigned last, int flags) noexcept {
  if (flags == 0) on_range_closing(first, last);
  return next_close_range.get()(first, last, flags);
}

MADTUN_HOOK void closefrom(int first) noexcept {
  on_range_closing(static_cast<unsigned>(std::max(first, 0)), UINT_MAX);
  next_closefrom.get()(first);
}
