#include "os/files.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>

namespace madtun {
namespace {

std::runtime_error make_size_error(const std::string& path, size_t max_size) {
  return std::runtime_error(path + " is larger than the limit of " +
                            std::to_string(max_size >> 10) + " KiB");
}

}  // namespace

// stat() precedes open(), because opening a FIFO blocks and opening a device can have side effects.
// If stat() fails, the caller's next system call reports the error.
void require_regular_file(const std::string& path, const std::string& operation) {
  struct stat file{};
  if (stat(path.c_str(), &file) < 0 || S_ISREG(file.st_mode)) return;
  const char* const kind = S_ISDIR(file.st_mode)    ? "a directory"
                           : S_ISFIFO(file.st_mode) ? "a FIFO"
                           : S_ISSOCK(file.st_mode) ? "a socket"
                                                    : "a device";
  throw std::runtime_error(operation + ": the path is " + kind + "; expected a regular file");
}

void require_size_within(const std::string& path, size_t max_size) {
  struct stat file{};
  if (stat(path.c_str(), &file) == 0 && static_cast<size_t>(file.st_size) > max_size)
    throw make_size_error(path, max_size);
}

void make_directories(const std::string& path, mode_t mode) {
  std::error_code ignored;
  if (path.empty() || std::filesystem::is_directory(path, ignored)) return;
  make_directories(std::filesystem::path(path).parent_path());
  if (mkdir(path.c_str(), mode) < 0 || chmod(path.c_str(), mode) < 0) {
    throw_errno("cannot create the directory " + path);
  }
}

// Any user who can open a file can flock() it, and so prevent the program from starting. For a
// world-readable directory, a private file inside it is therefore locked instead.
bool DirectoryLock::renew() {
  const std::scoped_lock lock(mutex_);
  const bool is_private = (mode_ & S_IRWXO) == 0;
  const std::string file = is_private ? path_ : path_ + "/lock";
  struct stat locked_stat{};
  struct stat path_stat{};
  if (fstat(locked_fd_.get(), &locked_stat) == 0 && stat(file.c_str(), &path_stat) == 0 &&
      locked_stat.st_dev == path_stat.st_dev && locked_stat.st_ino == path_stat.st_ino) {
    return false;
  }
  make_directories(path_, mode_);
  const int flags = is_private ? O_DIRECTORY : O_CREAT | O_NOFOLLOW | O_NONBLOCK;
  Fd new_fd(open(file.c_str(), O_RDONLY | O_CLOEXEC | flags, 0600), "cannot open " + file);
  if (flock(new_fd.get(), LOCK_EX | LOCK_NB) < 0) {
    if (errno != EWOULDBLOCK) throw_errno("cannot lock " + path_);
    throw std::runtime_error("another " + program_ + " is already running in " + path_);
  }
  locked_fd_ = std::move(new_fd);
  return true;
}

std::optional<std::string> read_file(const std::string& path, size_t max_size) {
  require_regular_file(path, "cannot read " + path);
  require_size_within(path, max_size);
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return std::nullopt;
  if (!file) throw_errno("cannot read " + path);
  std::string content;
  // The file may grow meanwhile, and one in procfs has no size.
  for (std::array<char, 65536> buffer; content.size() <= max_size;) {
    const ssize_t size = read(file.get(), buffer.data(), buffer.size());
    if (size < 0) throw_errno("cannot read " + path);
    if (size == 0) return content;
    content.append(buffer.data(), size);
  }
  throw make_size_error(path, max_size);
}

void replace_file(const std::string& path, const std::string& content, mode_t mode) {
  const std::string operation = "cannot write " + path;
  const std::string temporary_path = path + ".new";
  require_regular_file(path, operation);
  unlink(temporary_path.c_str());  // A stale temporary file may be a FIFO or a link.
  try {
    const Fd file(open(temporary_path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode),
                  "cannot write " + temporary_path);
    for (size_t written_bytes = 0; written_bytes < content.size();) {
      const ssize_t size =
          write(file.get(), &content[written_bytes], content.size() - written_bytes);
      if (size < 0) throw_errno(operation);
      written_bytes += size;
    }
    if (fsync(file.get()) < 0 || rename(temporary_path.c_str(), path.c_str()) < 0)
      throw_errno(operation);
  } catch (...) {
    unlink(temporary_path.c_str());
    throw;
  }
  const std::string directory = std::filesystem::absolute(path).parent_path();
  fsync(Fd(open(directory.c_str(), O_RDONLY | O_CLOEXEC)).get());
}

void remove_file(const std::string& path) {
  require_regular_file(path, "cannot remove " + path);
  if (unlink(path.c_str()) < 0 && errno != ENOENT) throw_errno("cannot remove " + path);
}

}  // namespace madtun
