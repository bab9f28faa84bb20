#include "daemon/state/state_files.hpp"

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "daemon/runtime/log.hpp"
#include "daemon/state/state_json.hpp"
#include "os/files.hpp"

namespace madtun {

StateFiles::StateFiles(const std::string& directory, State& state)
    : json_path_(directory + "/state.json"), database_(directory + "/state.db") {
  database_.read([&](int64_t id, const std::string& port, Row row) {
    row.add_to(state[port]);
    if (!ports_[port].emplace(std::move(row), id).second) pending_updates_[id] = {};
    last_id_ = last_written_id_ = id;
  });
  had_database_ = database_.exists();
  if (!had_database_) {
    import_json(state);
  } else if (std::error_code ignored; std::filesystem::exists(json_path_, ignored)) {
    log_warning(json_path_ + " is ignored, because " + database_.get_path() + " exists");
    has_json_ = true;
  }
}

void StateFiles::import_json(State& state) {
  const std::optional<std::string> text = read_file(json_path_, kMaxStateJsonSize);
  if (!text) return;
  try {
    state = parse_state_json(*text);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot use " + json_path_ + ": " + error.what() +
                             "; restore it, or move it away to start with empty state");
  }
  for (const auto& [name, port] : state) replace_rows(get_or_add_port(name), make_rows(port));
  has_json_ = true;
}

int64_t StateFiles::put_row(Port& port, Row row) {
  auto& [name, rows] = port;
  auto it = rows.find(row);
  if (it == rows.end()) {
    it = rows.emplace(std::move(row), ++last_id_).first;
  } else if (it->first == row) {
    return it->second;
  } else {
    auto node = rows.extract(it);
    node.key() = std::move(row);
    it = rows.insert(std::move(node)).position;
  }
  pending_updates_[it->second] = {&name, &it->first};
  return it->second;
}

// A row that was never written needs no pending deletion, so pending_updates_ stays bounded while
// the disk is full.
StateFiles::Rows::iterator StateFiles::erase_row(Port& port, Rows::iterator row) {
  if (row->second > last_written_id_) {
    pending_updates_.erase(row->second);
  } else {
    pending_updates_[row->second] = {};
  }
  return port.second.erase(row);
}

void StateFiles::replace_rows(Port& port, std::vector<Row> rows) {
  std::vector<int64_t> retained_ids;
  retained_ids.reserve(rows.size());
  for (Row& row : rows) retained_ids.push_back(put_row(port, std::move(row)));
  std::ranges::sort(retained_ids);
  for (auto row = port.second.begin(); row != port.second.end();) {
    row = std::ranges::binary_search(retained_ids, row->second) ? std::next(row)
                                                                : erase_row(port, row);
  }
}

void StateFiles::apply(const std::string& name, PortChanges changes) {
  Port& port = get_or_add_port(name);
  if (changes.all_rows) replace_rows(port, std::move(*changes.all_rows));
  for (auto& [key, change] : changes.records) {
    if (!change.is_erased) {
      put_row(port, std::move(change.row));
    } else if (const auto it = port.second.find(change.row); it != port.second.end()) {
      erase_row(port, it);
    }
  }
}

bool StateFiles::write(bool sync) {
  const bool is_migration = database_.needs_migration();
  const bool is_intact = !is_migration && database_.is_intact();
  if (!is_intact) {
    Database::Updates all_updates;
    for (const auto& [name, rows] : ports_) {
      for (const auto& [row, id] : rows) all_updates[id] = {&name, &row};
    }
    database_.create(all_updates);
  } else if (!pending_updates_.empty()) {
    database_.update(pending_updates_);
  }
  pending_updates_.clear();
  last_written_id_ = last_id_;
  // The rows are committed even if this throws, so erase_row() must already count them as written.
  if (sync && is_intact) database_.sync();
  if (is_migration) {
    log_info(database_.get_path() + " was migrated to version " +
             std::to_string(Database::kVersion));
  }
  const bool was_recreated = !is_intact && had_database_ && !is_migration;
  had_database_ = true;
  if (was_recreated) {
    log_warning(database_.get_path() + " was deleted or overwritten, and was written again");
  }
  // If the rename fails, or is lost in a power failure, the next start ignores state.json.
  if (std::exchange(has_json_, false)) {
    const std::string backup_path = json_path_ + ".migrated";
    if (std::rename(json_path_.c_str(), backup_path.c_str()) == 0) {
      log_info("the state is in " + database_.get_path() + "; renamed state.json to " +
               backup_path);
    } else if (errno != ENOENT) {
      log_warning("cannot rename " + json_path_ + ": " + std::generic_category().message(errno));
    }
  }
  return was_recreated;
}

}  // namespace madtun
