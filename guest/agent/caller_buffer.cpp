#include "guest/agent/caller_buffer.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>

#include <fstream>
#include <thread>

#include "mad/time.hpp"

namespace madtun {

std::optional<CallerBuffer> CallerBuffer::find(pid_t thread) {
  // The file contains "running" until the thread blocks on the CUSE request.
  for (const Time deadline = Clock::now() + 1s; Clock::now() < deadline;
       std::this_thread::sleep_for(100us)) {
    std::ifstream file("/proc/" + std::to_string(thread) + "/syscall");
    std::string syscall_number;
    file >> syscall_number;
    if (syscall_number == "running") continue;
    CallerBuffer buffer{thread};
    uint64_t fd = 0;
    file >> std::hex >> fd >> buffer.address >> buffer.size;
    if (file && syscall_number == std::to_string(SYS_read)) return buffer;
    break;
  }
  return std::nullopt;
}

bool CallerBuffer::write(Bytes bytes) const {
  const iovec local{const_cast<uint8_t*>(bytes.data()), bytes.size()};
  const iovec remote{reinterpret_cast<void*>(address), bytes.size()};
  return bytes.size() <= size &&
         process_vm_writev(thread, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes.size());
}

}  // namespace madtun
