#include "daemon/state/database.hpp"

#include <boost/crc.hpp>
#include <fmt/format.h>
#include <sqlite3.h>
#include <sys/stat.h>

#include <cstring>
#include <filesystem>
#include <ranges>

#include "daemon/runtime/log.hpp"
#include "daemon/state/wal_check.hpp"
#include "os/files.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

constexpr int kApplicationId = 0x6d'61'64'74;  // "madt"
constexpr size_t kPageSize = 1024;
constexpr int kPagesPerCheckpoint = 1000;
// One transaction can write every page, and each frame has a header.
constexpr size_t kMaxLogSize = 2 * Database::kMaxSize;
constexpr const char* kSchema =
    "CREATE TABLE records (id INTEGER PRIMARY KEY, port TEXT NOT NULL, kind TEXT NOT NULL,"
    " vf TEXT NOT NULL, bytes BLOB NOT NULL, checksum INTEGER NOT NULL);"
    "CREATE TABLE identity_digest (id INTEGER PRIMARY KEY, value INTEGER NOT NULL)";

using Checksums = std::map<int64_t, uint32_t>;

// Part of the stored format. No text column contains a zero byte, so the input is unambiguous.
uint32_t compute_checksum(int64_t id, std::string_view port, const Row& row) {
  const std::string id_text = std::to_string(id);
  boost::crc_32_type crc;
  for (const std::string_view column :
       {std::string_view(id_text), port, row.get_kind(), row.get_vf(), row.get_bytes()}) {
    crc.process_bytes(column.data(), column.size());
    crc.process_byte(0);
  }
  return crc.checksum();
}

int64_t compute_digest(const Checksums& checksums) {
  int64_t sum = 0;
  for (const uint32_t checksum : checksums | std::views::values) sum += checksum;
  return sum;
}

// SQLite's detailed messages may quote the file's contents, so only the fixed text of the result
// code is used.
void check_sqlite_result(sqlite3* database, int result) {
  const int code = result & 0xff;
  if (code == SQLITE_OK || code == SQLITE_ROW || code == SQLITE_DONE) return;
  // The SQL statements are constant, so SQLITE_ERROR means that the schema is not the expected one.
  if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR) {
    throw Database::CorruptionError(kTruncatedOrCorrupt);
  }
  const bool has_errno = code == SQLITE_IOERR || code == SQLITE_CANTOPEN;
  const int error = has_errno ? sqlite3_system_errno(database) : 0;
  throw std::runtime_error(error != 0 ? std::strerror(error) : sqlite3_errstr(code));
}

void execute_sql(sqlite3* database, const std::string& sql) {
  check_sqlite_result(database, sqlite3_exec(database, sql.c_str(), nullptr, nullptr, nullptr));
}

class Statement {
 public:
  Statement(sqlite3* database, const char* sql) : database_(database) {
    check_sqlite_result(database, sqlite3_prepare_v2(database, sql, -1, &statement_, nullptr));
  }
  Statement(const Statement&) = delete;
  Statement& operator=(const Statement&) = delete;
  ~Statement() { sqlite3_finalize(statement_); }

  // Returns false after the last row, and resets the statement for reuse.
  bool step() {
    const int result = sqlite3_step(statement_);
    check_sqlite_result(database_, result);
    if (result != SQLITE_ROW) sqlite3_reset(statement_);
    return result == SQLITE_ROW;
  }
  void bind_integer(int index, int64_t value) { sqlite3_bind_int64(statement_, index, value); }
  void bind_text(int index, std::string_view text) {
    sqlite3_bind_text64(statement_, index, text.data(), text.size(), SQLITE_STATIC, SQLITE_UTF8);
  }
  void bind_blob(int index, std::string_view bytes) {
    sqlite3_bind_blob64(statement_, index, bytes.data(), bytes.size(), SQLITE_STATIC);
  }
  int64_t get_integer(int column) { return sqlite3_column_int64(statement_, column); }
  std::string_view get_bytes(int column) {
    const auto* const data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
    return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
  }

 private:
  sqlite3* database_;
  sqlite3_stmt* statement_ = nullptr;
};

std::string query_value(sqlite3* database, const char* sql) {
  Statement statement(database, sql);
  return statement.step() ? std::string(statement.get_bytes(0)) : "";
}

// Updates `identity_checksums` only if the transaction commits.
void write_rows(sqlite3* database, const Database::Updates& updates,
                Checksums& identity_checksums) {
  Statement replace_row(
      database, "REPLACE INTO records (id, port, kind, vf, bytes, checksum) VALUES (?,?,?,?,?,?)");
  Statement delete_row(database, "DELETE FROM records WHERE id = ?");
  std::optional<Checksums> new_checksums;  // Empty unless an identity row changes.
  execute_sql(database, "BEGIN");
  try {
    for (const auto& [id, update] : updates) {
      const bool is_identity =
          update.row != nullptr ? update.row->is_identity() : identity_checksums.contains(id);
      if (is_identity && !new_checksums) new_checksums = identity_checksums;
      Statement& statement = update.row != nullptr ? replace_row : delete_row;
      statement.bind_integer(1, id);
      if (update.row != nullptr) {
        const uint32_t checksum = compute_checksum(id, *update.port, *update.row);
        replace_row.bind_text(2, *update.port);
        replace_row.bind_text(3, update.row->get_kind());
        replace_row.bind_text(4, update.row->get_vf());
        replace_row.bind_blob(5, update.row->get_bytes());
        replace_row.bind_integer(6, checksum);
        if (is_identity) (*new_checksums)[id] = checksum;
      } else if (is_identity) {
        new_checksums->erase(id);
      }
      statement.step();
    }
    if (new_checksums) {
      execute_sql(database, fmt::format("UPDATE identity_digest SET value = {}",
                                        compute_digest(*new_checksums)));
    }
    execute_sql(database, "COMMIT");
    if (new_checksums) identity_checksums = std::move(*new_checksums);
  } catch (const std::runtime_error&) {
    // This fails harmlessly if SQLite has already rolled back.
    sqlite3_exec(database, "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

std::string make_file_uri(const std::string& path) {
  std::string uri = "file:";
  for (const unsigned char byte : path) uri += fmt::format("%{:02x}", byte);
  return uri;
}

// SQLite creates the write-ahead log beside the target of a symbolic link.
std::string resolve_symlink(std::string path) {
  std::error_code error;
  const auto target = std::filesystem::read_symlink(path, error);
  if (error) return path;
  return std::filesystem::weakly_canonical(std::filesystem::path(path).parent_path() / target);
}

}  // namespace

Database::Database(std::string path)
    : path_(resolve_symlink(std::move(path))), log_path_(path_ + "-wal") {}

Database::FileVersion Database::get_file_version(const std::string& path) {
  struct stat file{};
  if (stat(path.c_str(), &file) < 0) return {};
  return {file.st_ino, file.st_size, file.st_mtim.tv_sec * 1'000'000'000 + file.st_mtim.tv_nsec};
}

Database::SqliteHandle Database::open_connection(const std::string& name, int flags,
                                                 const char* vfs) {
  sqlite3* database = nullptr;
  const int result = sqlite3_open_v2(name.c_str(), &database, flags | SQLITE_OPEN_NOMUTEX, vfs);
  SqliteHandle connection(database, sqlite3_close_v2);
  check_sqlite_result(database, result);
  // Closing must not write, because the files at these paths may have been replaced by then.
  sqlite3_db_config(database, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
  sqlite3_db_config(database, SQLITE_DBCONFIG_ENABLE_VIEW, 0, nullptr);
  sqlite3_db_config(database, SQLITE_DBCONFIG_ENABLE_TRIGGER, 0, nullptr);
  execute_sql(database, "PRAGMA locking_mode = EXCLUSIVE; PRAGMA temp_store = MEMORY");
  return connection;
}

void Database::read(const Visitor& visit) {
  for (const std::string& path : {path_, log_path_, path_ + "-journal"}) {
    require_regular_file(path, "cannot read " + path);
    require_size_within(path, path == path_ ? kMaxSize : kMaxLogSize);
  }
  file_version_ = get_file_version(path_);
  if (file_version_.inode == 0 && errno != ENOENT) throw_errno("cannot read " + path_);
  log_version_ = get_file_version(log_path_);
  if (file_version_.inode == 0) return;
  try {
    read_rows(visit);
  } catch (const CorruptionError& error) {
    throw std::runtime_error("cannot use " + path_ + ": " + error.what() +
                             "; restore it, or move it away to start with empty state");
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot read " + path_ + ": " + error.what());
  }
  check_log();
}

void Database::read_rows(const Visitor& visit) {
  // SQLite would treat an empty file as a new database, and delete its log.
  if (file_version_.size == 0) throw CorruptionError(kTruncatedOrCorrupt);
  // It would also pad a truncated last page with zeros, which is correct only if the log has that
  // page.
  const bool has_log = log_version_.size != 0;
  if (file_version_.size % kPageSize != 0 && !has_log) throw CorruptionError(kTruncatedOrCorrupt);
  // Takes no locks and creates no log, so that it works on a read-only file system.
  const SqliteHandle connection =
      open_connection(make_file_uri(path_) + (has_log ? "" : "?immutable=1"),
                      SQLITE_OPEN_READONLY | SQLITE_OPEN_URI, "unix-none");
  sqlite3* const database = connection.get();
  if (query_value(database, "PRAGMA application_id") != std::to_string(kApplicationId)) {
    throw CorruptionError("the application_id is not madtun's");
  }
  const std::string version = query_value(database, "PRAGMA user_version");
  needs_migration_ = version == "1";
  if (!needs_migration_ && version != std::to_string(kVersion)) {
    throw CorruptionError(fmt::format(
        "the format is version {}, and this release reads versions 1 to {}", version, kVersion));
  }
  if (query_value(database, "PRAGMA quick_check(1)") != "ok")
    throw CorruptionError(kTruncatedOrCorrupt);
  // A damaged column type would make SQLite convert the values that are written later.
  if (!needs_migration_ &&
      query_value(database, "SELECT group_concat(sql, ';') FROM sqlite_master") != kSchema) {
    throw CorruptionError(kTruncatedOrCorrupt);
  }
  Statement rows(database, "SELECT * FROM records ORDER BY id");
  while (rows.step()) {
    const int64_t id = rows.get_integer(0);
    const std::string port(rows.get_bytes(1));
    auto row = Row::from_columns(rows.get_bytes(2), rows.get_bytes(3), rows.get_bytes(4));
    const uint32_t checksum = row ? compute_checksum(id, port, *row) : 0;
    if (!row || id <= 0 || id > INT64_MAX / 2 || escape_control_characters(port) != port ||
        escape_control_characters(row->get_vf()) != row->get_vf() ||
        (!needs_migration_ && rows.get_integer(5) != checksum)) {
      throw CorruptionError(fmt::format("row {} is corrupt", id));
    }
    if (row->is_identity()) identity_checksums_[id] = checksum;
    visit(id, port, std::move(*row));
  }
  if (!needs_migration_ && query_value(database, "SELECT value FROM identity_digest") !=
                               std::to_string(compute_digest(identity_checksums_))) {
    throw CorruptionError("the GUID rows do not match their digest");
  }
}

// A power failure can damage the unsynced part of the log, so damage prevents the start only if the
// log may hold GUIDs.
void Database::check_log() const {
  if (is_wal_undamaged(log_path_, kPageSize)) return;
  if (needs_migration_) {
    throw std::runtime_error("cannot use " + log_path_ + ": " + kTruncatedOrCorrupt +
                             "; restore the file, or rename it to start without its transactions");
  }
  log_warning(log_path_ + " is damaged; no GUID is affected, but the latest changes to groups, " +
              "service records, subscriptions and connections may be lost");
}

bool Database::is_intact() const {
  return file_version_.inode != 0 && get_file_version(path_) == file_version_ &&
         get_file_version(log_path_) == log_version_;
}

// The database is built in memory, so that replace_file() can install it atomically.
void Database::create(const Updates& rows) {
  // The log of version 1 holds GUIDs, which must survive a crash before the file is replaced.
  if (needs_migration_ && is_intact() && log_version_.size != 0) sync();
  connection_.reset();
  file_version_ = {};
  identity_checksums_.clear();
  // A stale log would be replayed into the new file.
  for (const std::string& path : {log_path_, path_ + "-journal"}) remove_file(path);
  std::string image;
  {
    const SqliteHandle memory_database = open_connection(":memory:", SQLITE_OPEN_READWRITE);
    execute_sql(memory_database.get(),
                fmt::format("PRAGMA page_size = {}; PRAGMA application_id = {};"
                            "PRAGMA user_version = {}; {};"
                            "INSERT INTO identity_digest VALUES (1, 0)",
                            kPageSize, kApplicationId, kVersion, kSchema));
    write_rows(memory_database.get(), rows, identity_checksums_);
    sqlite3_int64 size = 0;
    const std::unique_ptr<unsigned char, void (*)(void*)> bytes(
        sqlite3_serialize(memory_database.get(), "main", &size, 0), sqlite3_free);
    if (!bytes) throw std::runtime_error("cannot write " + path_ + ": out of memory");
    image.assign(reinterpret_cast<const char*>(bytes.get()), size);
  }
  // These two header bytes select WAL mode. An in-memory database cannot use that mode, and a crash
  // during a later switch to it would need a rollback journal.
  image[18] = image[19] = 2;
  replace_file(path_, image);
  file_version_ = get_file_version(path_);
  log_version_ = {};
  needs_migration_ = false;
}

void Database::open_for_writing() {
  connection_ = open_connection(make_file_uri(path_), SQLITE_OPEN_READWRITE | SQLITE_OPEN_URI);
  try {
    execute_sql(connection_.get(),
                fmt::format("PRAGMA journal_mode = WAL; PRAGMA max_page_count = {};"
                            "PRAGMA synchronous = NORMAL",
                            kMaxSize / kPageSize));
    // The hook disables SQLite's automatic checkpoints, so that the file changes only at known
    // times.
    const auto count_pages = [](void* pages, sqlite3*, const char*, int count) {
      *static_cast<int*>(pages) = count;
      return SQLITE_OK;
    };
    sqlite3_wal_hook(connection_.get(), count_pages, &log_page_count_);
    checkpoint();  // A killed process may not have synced its writes.
  } catch (const std::runtime_error&) {
    connection_.reset();
    throw;
  }
}

// Syncs both files. The log is truncated, because SQLite would otherwise apply the frames before a
// damaged one over the newer pages of state.db.
void Database::checkpoint() {
  const int result = sqlite3_wal_checkpoint_v2(connection_.get(), "main",
                                               SQLITE_CHECKPOINT_TRUNCATE, nullptr, nullptr);
  if (const FileVersion current_version = get_file_version(path_);
      current_version.inode == file_version_.inode)
    file_version_ = current_version;
  log_page_count_ = 0;
  check_sqlite_result(connection_.get(), result);
}

// If the log was deleted or replaced during the write, log_version_ is not updated, so is_intact()
// detects it.
void Database::record_log_version() {
  const FileVersion current_version = get_file_version(log_path_);
  if (log_version_.inode == 0 || current_version.inode == log_version_.inode)
    log_version_ = current_version;
}

void Database::update(const Updates& updates) {
  run_write([&] {
    if (log_page_count_ >= kPagesPerCheckpoint) checkpoint();
    write_rows(connection_.get(), updates, identity_checksums_);
  });
}

void Database::sync() {
  run_write([this] { checkpoint(); });
}

void Database::run_write(const std::function<void()>& write) {
  try {
    if (!connection_) open_for_writing();
    write();
    record_log_version();
  } catch (const CorruptionError& error) {
    file_version_ = {};
    throw CorruptionError("cannot write " + path_ + ": " + error.what());
  } catch (const std::runtime_error& error) {
    record_log_version();
    throw std::runtime_error("cannot write " + path_ + ": " + error.what());
  }
}

void Database::close() {
  if (connection_ && is_intact()) {
    sqlite3_db_config(connection_.get(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0, nullptr);
  }
  connection_.reset();
}

}  // namespace madtun
