// Prevents a heap overflow in libibumad.
//
// umad_get_ca() allocates an element for each file of a port's `pkeys` directory, and uses the
// file's name as its index. While the kernel removes or adds an adapter, the listing has gaps, so
// an index can exceed that count. No check before the call can exclude that race. This file
// therefore overrides scandir() for the process, and makes such a listing fail, which libibumad
// handles.
#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <span>
#include <string_view>
#include <utility>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int scandir(const char* path, dirent*** result,
                                                      int (*filter)(const dirent*),
                                                      int (*compare)(const dirent**,
                                                                     const dirent**)) {
  const int count = scandirat(AT_FDCWD, path, result, filter, compare);
  if (count <= 0 || !std::string_view(path).ends_with("/pkeys")) return count;
  const std::span entries(*result, count);
  const auto is_in_bounds = [&](const dirent* entry) {
    return std::strtoul(entry->d_name, nullptr, 0) < entries.size();
  };
  if (std::ranges::all_of(entries, is_in_bounds)) return count;
  std::ranges::for_each(entries, std::free);
  std::free(static_cast<void*>(std::exchange(*result, nullptr)));
  errno = ENOENT;
  return -1;
}
