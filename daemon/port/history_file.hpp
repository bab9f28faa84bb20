// The memory of the history: a file in runtime_dir that is mapped, and grows up to a limit.
//
// That directory is normally in a tmpfs that outlasts the service, so the history survives a kill,
// and is never written to a disk. A helper thread allocates and maps each new part before the
// writer may use it. The routing thread therefore takes no page fault, and a full file system only
// limits the size, where a sparse file would cause SIGBUS. The file never shrinks, since a reader
// may have mapped it.
#pragma once

#include <atomic>
#include <span>

#include "daemon/runtime/job_thread.hpp"
#include "history/format.hpp"
#include "os/mapping.hpp"

namespace madtun {

class HistoryFile {
 public:
  static constexpr size_t kInitialSize = size_t{4} << 20, kGrowthFactor = 4;

  // Keeps the existing file unless it has another version or exceeds `max_size`. If no file can be
  // created, the history is in anonymous memory. With a `max_size` of zero there is none.
  HistoryFile(const std::string& runtime_dir, size_t max_size);

  // The blocks that the file may ever have, and the number of them that it has now.
  std::span<HistoryBlock> get_blocks() const { return blocks_; }
  const std::atomic<size_t>& get_usable_count() const { return usable_count_; }

  // Starts to enlarge the file once the writer has used a fraction of it.
  void report_usage(size_t used_count) {
    if (used_count >= growth_threshold_) [[unlikely]]
      start_growth(used_count);
  }

 private:
  // Returns the size of the file, or zero if it cannot be kept.
  size_t open_existing_file(const std::string& path);
  void map_file(size_t size);
  void allocate_range(size_t size);
  void start_growth(size_t used_count);

  size_t max_size_;
  Fd file_;
  Mapping<HistoryHeader> mapping_;
  std::span<HistoryBlock> blocks_;
  size_t allocated_size_ = 0;  // After the constructor, only for the helper thread.
  std::atomic<size_t> usable_count_ = 0;
  size_t requested_size_ = 0, growth_threshold_ = SIZE_MAX;
  JobThread thread_{"history"};
};

// Maps the pages of an address range for writing, without changing their content.
void populate_pages(void* address, size_t size);

}  // namespace madtun
