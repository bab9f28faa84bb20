#include "daemon/port/history_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <system_error>

#include "daemon/runtime/log.hpp"

namespace madtun {

// A kernel before 5.14 lacks the advice, and there the first write to each page has a minor fault.
void populate_pages(void* address, size_t size) { madvise(address, size, MADV_POPULATE_WRITE); }

HistoryFile::HistoryFile(const std::string& runtime_dir, size_t max_size) : max_size_(max_size) {
  const std::string path = get_history_path(runtime_dir);
  const size_t existing_size = open_existing_file(path);
  if (existing_size == 0) unlink(path.c_str());
  if (max_size == 0) return;
  requested_size_ = std::max(existing_size, std::min(kInitialSize, max_size));
  try {
    if (existing_size == 0)
      file_ = Fd(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600), "cannot create");
    map_file(requested_size_);
    struct statfs file_system{};
    if (fstatfs(file_.get(), &file_system) == 0 && file_system.f_type != TMPFS_MAGIC)
      log_info(path + " is not in a tmpfs, so the kernel writes it to disk, which can delay MADs");
  } catch (const std::system_error& error) {
    log_warning(path + ": " + error.what() + "; the history will end with this process");
    unlink(path.c_str());
    file_ = Fd();
    map_file(requested_size_);
  }
  *mapping_ = HistoryHeader();
  if (requested_size_ < max_size_)
    growth_threshold_ = count_history_blocks(requested_size_) / kGrowthFactor;
}

size_t HistoryFile::open_existing_file(const std::string& path) {
  file_ = Fd(open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status{};
  HistoryHeader header{.magic = {}};
  const bool is_usable =
      fstat(file_.get(), &status) == 0 && status.st_mode == (S_IFREG | 0600) &&
      status.st_uid == geteuid() && std::cmp_less_equal(status.st_size, max_size_) &&
      pread(file_.get(), &header, sizeof header, 0) == sizeof header && header == HistoryHeader();
  return is_usable ? status.st_size : 0;
}

void HistoryFile::map_file(size_t size) {
  mapping_ = map_memory<HistoryHeader>(
      max_size_, file_ ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, file_.get());
  madvise(mapping_.get(), max_size_, MADV_DONTDUMP);
  madvise(mapping_.get(), max_size_, MADV_DONTFORK);
  blocks_ = {reinterpret_cast<HistoryBlock*>(mapping_.get() + 1), count_history_blocks(max_size_)};
  allocated_size_ = 0;
  allocate_range(size);
}

// Each step is short, since it holds a lock that the routing thread needs for a new mapping.
void HistoryFile::allocate_range(size_t size) {
  constexpr size_t kStepSize = size_t{1} << 20;
  while (allocated_size_ < size) {
    const size_t step_size = std::min(kStepSize, size - allocated_size_);
    if (const int error = file_ ? posix_fallocate(file_.get(), static_cast<off_t>(allocated_size_),
                                                  static_cast<off_t>(step_size))
                                : 0) {
      throw std::system_error(error, std::generic_category(),
                              "cannot allocate " + std::to_string(size >> 20) + " MiB");
    }
    populate_pages(reinterpret_cast<char*>(mapping_.get()) + allocated_size_, step_size);
    allocated_size_ += step_size;
    usable_count_.store(count_history_blocks(allocated_size_), std::memory_order_release);
  }
}

void HistoryFile::start_growth(size_t used_count) {
  requested_size_ = std::min(requested_size_ * kGrowthFactor, max_size_);
  growth_threshold_ =
      requested_size_ == max_size_
          ? SIZE_MAX
          : std::max(count_history_blocks(requested_size_) / kGrowthFactor, used_count + 1);
  thread_.post([this, size = requested_size_] {
    try {
      allocate_range(size);
    } catch (const std::system_error& error) {
      log_warning("the history is limited to " + std::to_string(allocated_size_ >> 20) +
                  " MiB: " + error.what());
    }
  });
}

}  // namespace madtun
