#include "guest/rdmacm/descriptor_table.hpp"

#include <system_error>

namespace madtun::rdmacm {

void DescriptorTable::set(int fd, ChannelId channel) {
  if (fd >= kPageSize * kPageCount) {
    throw std::system_error(std::make_error_code(std::errc::too_many_files_open));
  }
  std::atomic<Page*>& page = pages_[fd / kPageSize];
  if (page == nullptr) page = new Page();
  (*page)[fd % kPageSize] = channel;
  if (fd >= fd_limit_) fd_limit_ = fd + 1;
}

}  // namespace madtun::rdmacm
