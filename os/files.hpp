// File system operations. A failure throws an exception with a one-line message for the operator.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "os/fd.hpp"

namespace madtun {

// A new directory gets `mode`, and new parents get 0755, regardless of the umask.
void make_directories(const std::string& path, mode_t mode = 0755);

// Excludes other instances of the program from a directory, until the process exits.
class DirectoryLock {
 public:
  // Creates the directory if it is missing.
  DirectoryLock(std::string path, mode_t mode, std::string program = "madtund")
      : path_(std::move(path)), mode_(mode), program_(std::move(program)) {
    renew();
  }

  // The lock is on the directory's inode, so it has no effect after the directory is deleted or
  // moved. In that case this creates and locks the directory at the path, and returns true.
  // Thread-safe.
  bool renew();

 private:
  std::string path_;
  mode_t mode_;
  std::string program_;
  std::mutex mutex_;
  Fd locked_fd_;
};

// Throws an error prefixed with `operation` if `path` exists and is not a regular file or a link to
// one. read_file(), replace_file() and remove_file() make the same check.
void require_regular_file(const std::string& path, const std::string& operation);

// Throws if `path` has more than `max_size` bytes. A missing file passes.
void require_size_within(const std::string& path, size_t max_size);

// Returns nullopt if the file does not exist. A file over `max_size` is refused without being read.
std::optional<std::string> read_file(const std::string& path, size_t max_size);

// Atomic: after a crash at any point, the file has either its old or its new content.
void replace_file(const std::string& path, const std::string& content, mode_t mode = 0600);

// Succeeds if the file does not exist.
void remove_file(const std::string& path);

}  // namespace madtun
