#include "guest/diagnostics.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

#include "os/printable.hpp"

namespace madtun {
namespace {

// Returns false if `text` was already marked, or if the table is full. It is lock-free, because a
// fork could leave a lock held.
bool mark_printed(std::string_view text) {
  static constinit std::array<std::atomic<size_t>, 64> printed_hashes{};
  const size_t hash = std::hash<std::string_view>()(text) | 1;
  for (std::atomic<size_t>& slot : printed_hashes) {
    size_t stored_hash = 0;
    if (slot.compare_exchange_strong(stored_hash, hash)) return true;
    if (stored_hash == hash) return false;
  }
  return false;
}

}  // namespace

int update_debug_level(int new_level) {
  static std::atomic<int> level = std::getenv("MADTUN_DEBUG") != nullptr ? 1 : 0;
  if (new_level >= 0) level = new_level;
  return level;
}

bool are_diagnostics_enabled() { return update_debug_level() > 0 || isatty(STDERR_FILENO) == 1; }

// It does not use stdio, because a thread of the program may hold stdio's lock while it waits for
// this library's lock.
void print_once(std::string_view text) noexcept {
  if (!are_diagnostics_enabled() || !mark_printed(text)) return;
  try {
    std::string line = "madtun: " + escape_control_characters(text) + "\n";
    const iovec buffer{line.data(), line.size()};
    [[maybe_unused]] const ssize_t written = writev(STDERR_FILENO, &buffer, 1);
  } catch (const std::bad_alloc&) {  // The line is dropped.
  }
}

}  // namespace madtun
