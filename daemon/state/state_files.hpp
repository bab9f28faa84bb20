// The files that hold the routers' state. Every call may block on the disk. Not thread-safe.
//
// It keeps in memory the rows that state.db should contain, and which of them are not yet written.
// A failed write therefore loses nothing, and a deleted or overwritten file is recreated without
// reading the routers' state again.
//
// If there is no state.db, state.json is imported at startup. state.db is created atomically with
// all imported rows, so a state.json beside it is redundant and is not read. In both cases
// state.json is renamed after the first successful write.
#pragma once

#include "daemon/state/database.hpp"

namespace madtun {

// The changes to one port's records. `all_rows` replaces all of them; `records` are applied after
// it.
struct PortChanges {
  struct Change {
    Row row;
    bool is_erased = false;
    bool is_new = false;  // The record did not exist before this batch.
  };

  std::optional<std::vector<Row>> all_rows;
  std::map<std::string, Change> records;  // By Row::get_key().
};

class StateFiles {
 public:
  // Loads the stored records into `state`, and writes nothing. Throws if a file is unreadable, so
  // that it is never overwritten.
  StateFiles(const std::string& directory, State& state);

  // Changes only the rows in memory.
  void apply(const std::string& port, PortChanges changes);
  // Writes the pending changes. Returns true if state.db had been deleted or overwritten, and was
  // recreated.
  bool write(bool sync);
  void close() { database_.close(); }

 private:
  struct KeyLess {
    bool operator()(const Row& a, const Row& b) const { return a.get_key() < b.get_key(); }
  };
  using Rows = std::map<Row, int64_t, KeyLess>;  // The value is the row ID in the database.
  using Port = std::map<std::string, Rows>::value_type;

  Port& get_or_add_port(const std::string& name) { return *ports_.try_emplace(name).first; }
  int64_t put_row(Port& port, Row row);
  Rows::iterator erase_row(Port& port, Rows::iterator row);
  void replace_rows(Port& port, std::vector<Row> rows);
  void import_json(State& state);

  std::string json_path_;
  bool has_json_ = false;
  Database database_;
  bool had_database_ = false;
  std::map<std::string, Rows> ports_;
  Database::Updates pending_updates_;
  int64_t last_id_ = 0;
  int64_t last_written_id_ = 0;
};

}  // namespace madtun
