// The SQLite database state.db: one table with a row for each record, and a write-ahead log.
//
// Row IDs increase in order of creation, and the table has no other index. New records therefore
// share a page, and a change writes about one page to the log, regardless of the number of rows.
//
// The connection uses exclusive locking. SQLite then needs no shared memory file, whose truncation
// would kill the process, and any unexpected change to the files is known to be external.
//
// SQLite detects neither a changed byte in a row nor a damaged log, so three rules protect GUIDs:
// - Each row has a CRC-32 of all its columns.
// - The table `identity_digest` has the sum of the checksums of the identity rows, which detects a
//   missing or outdated one. Other changes do not write it.
// - sync() moves the log into state.db and empties it, so a lost log loses no synced row.
// Version 1 has none of them. It is read, and replaced by the first write.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "daemon/state/row.hpp"

struct sqlite3;

namespace madtun {

class Database {
 public:
  static constexpr int kVersion = 2;
  static constexpr size_t kMaxSize = size_t{1} << 30;

  // An error that a retry cannot resolve.
  struct CorruptionError : std::runtime_error {
    using std::runtime_error::runtime_error;
  };
  // The new contents of a row. If `row` is null, the row is deleted.
  struct Update {
    const std::string* port = nullptr;
    const Row* row = nullptr;
  };
  using Updates = std::map<int64_t, Update>;
  using Visitor = std::function<void(int64_t id, const std::string& port, Row row)>;

  // Does not open or create the file.
  explicit Database(std::string path);

  const std::string& get_path() const { return path_; }
  // Whether the file existed at the last read() or write.
  bool exists() const { return file_version_.inode != 0; }

  // Visits the rows in ID order, and modifies no file. Throws if the database is corrupt or has
  // an unknown version.
  void read(const Visitor& visit);
  // Whether the file has version 1, and so needs create() before update().
  bool needs_migration() const { return needs_migration_; }
  // False if the files are missing, or have changed since this object last read or wrote them.
  bool is_intact() const;
  // Replaces any existing file atomically: after a crash, state.db has all of `rows` or none.
  void create(const Updates& rows);
  // Writes one transaction, which survives a kill.
  void update(const Updates& updates);
  // Makes all earlier transactions survive a power failure, and the loss of the log.
  void sync();
  // Checkpoints the write-ahead log, so that state.db is self-contained.
  void close();

 private:
  struct FileVersion {
    uint64_t inode = 0;  // Zero if there is no file.
    int64_t size = 0;
    int64_t mtime_ns = 0;
    bool operator==(const FileVersion&) const = default;
  };
  using SqliteHandle = std::unique_ptr<sqlite3, int (*)(sqlite3*)>;

  static FileVersion get_file_version(const std::string& path);
  static SqliteHandle open_connection(const std::string& name, int flags,
                                      const char* vfs = nullptr);
  void read_rows(const Visitor& visit);
  void check_log() const;
  void run_write(const std::function<void()>& write);
  void open_for_writing();
  void checkpoint();
  void record_log_version();

  std::string path_, log_path_;
  FileVersion file_version_, log_version_;
  int log_page_count_ = 0;
  bool needs_migration_ = false;
  std::map<int64_t, uint32_t> identity_checksums_;  // By row ID, as last committed.
  SqliteHandle connection_{nullptr, nullptr};
};

}  // namespace madtun
