// The buffer of a thread that is blocked in read(2) on the CUSE device.
//
// If the buffer is too small for a message, the kernel's umad fails with ENOSPC and also writes the
// required length into the buffer. libibumad relies on both. CUSE can return data or an error, but
// not both, so the agent finds the buffer in /proc/TID/syscall and writes to it directly.
#pragma once

#include <sys/types.h>

#include <optional>

#include "mad/big_endian.hpp"

namespace madtun {

struct CallerBuffer {
  // Returns nullopt if the thread is not in read(2), or if the agent may not inspect it.
  static std::optional<CallerBuffer> find(pid_t thread);

  bool write(Bytes bytes) const;

  pid_t thread;
  uintptr_t address = 0;
  size_t size = 0;  // The count passed to read(2). A CUSE request may cover only a part.
};

}  // namespace madtun
