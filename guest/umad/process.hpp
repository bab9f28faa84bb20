// The process's Devices, and the wrappers through which every umad_* function calls them. The
// callers are C programs, so no exception may escape.
#pragma once

#include <pthread.h>

#include <cerrno>
#include <new>

#include "guest/device.hpp"
#include "guest/diagnostics.hpp"

#define MADTUN_EXPORT extern "C" __attribute__((visibility("default")))

namespace madtun {

// A Device is created on first use, and is never destroyed.
Device& get_device(const std::string& link_address);
// Returns the Device of each of list_link_addresses(), as that was when it first succeeded.
std::vector<Device*> list_devices();
// Returns the new port's descriptor.
int open_port(Device& device);
// Returns the only Device on which `fd` can be an open port, or null.
Device* find_port_device(int fd);

// Out of line, so that its callers' frames need no exception tables.
[[gnu::noinline]] int catch_exceptions(auto& body) noexcept {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return -ENOMEM;
  } catch (const std::exception& error) {
    print_once(error.what());
    return -ENODEV;
  }
}

// Calls `body`. If `body` throws or returns a negative errno, the result is a
// negative errno and errno is set. Otherwise errno is preserved.
//
// Thread cancellation is disabled during the call. A cancelled thread must not unwind through a
// frame with destructors, because this library's C++ runtime is not the process's.
int call_from_c(auto body) {
  const int saved_errno = errno;
  int saved_cancel_state = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &saved_cancel_state);
  const int result = catch_exceptions(body);
  pthread_setcancelstate(saved_cancel_state, nullptr);
  errno = result < 0 && result != Device::kWouldBlock ? -result : saved_errno;
  return result;
}

// Likewise calls `body` with the Device of the port `fd`.
int call_device(int fd, auto body) {
  return call_from_c([&] {
    Device* const device = find_port_device(fd);
    return device != nullptr ? body(*device) : -EBADF;
  });
}

}  // namespace madtun
