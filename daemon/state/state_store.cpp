#include "daemon/state/state_store.hpp"

#include "daemon/runtime/log.hpp"
#include "daemon/state/write_errors.hpp"

namespace madtun {
namespace {

bool is_alias(const StoredRecord& record) {
  return std::holds_alternative<PersistentState::Alias>(record);
}

}  // namespace

StateStore::StateStore(EventLoop& loop, const std::string& directory, DirectoryLock& lock)
    : directory_lock_(lock),
      files_(directory, unopened_),
      timer_(loop.add_timer([this] { submit_batch(); })),
      progress_source_(loop.add_io_source(progress_event_.get_fd(), [this] { on_progress(); })),
      writer_("state-writer", [this] { write_and_report(/*has_batch=*/false); }, kCheckInterval) {}

StateStore::~StateStore() {
  writer_.stop();
  apply_batch(std::move(current_batch_));
  if (const auto result = write_files(); !result) {
    log_warning(result.error() + "; the latest state is lost");
  }
  files_.close();
}

void StateStore::open_port(const std::string& port, const PersistentState& state,
                           std::function<void(uint64_t)> on_stored) {
  std::vector<Row> rows = make_rows(state);
  OpenPort& open_entry = open_ports_[port] = {std::move(on_stored), {}};
  for (const Row& row : rows) open_entry.keys.emplace(row.get_key());
  current_batch_.ports[port] = {std::move(rows), {}};
  unopened_.erase(port);
  ++serial_;
  on_change(/*must_sync=*/true);
}

void StateStore::orphan_unopened_records(const std::set<std::string>& names) {
  if (names.empty()) return;
  for (auto& [port, state] : unopened_) {
    const auto add_change = [&](const StoredRecord& record, bool is_erased) {
      const Row row(record);
      current_batch_.ports[port].records.insert_or_assign(
          std::string(row.get_key()), PortChanges::Change{.row = row, .is_erased = is_erased});
      current_batch_.serial_to_sync = ++serial_;
    };
    const auto orphan_records = [&](auto& records) {
      for (auto& record : records) {
        if (!names.contains(record.vf)) continue;
        add_change(record, /*is_erased=*/true);
        record.vf.clear();
        add_change(record, /*is_erased=*/false);
      }
    };
    orphan_records(state.aliases);
    orphan_records(state.requests);
    orphan_records(state.connections);
  }
  schedule_batch();
}

uint64_t StateStore::store_record(const std::string& port, const StoredRecord& record) {
  ++serial_;
  const auto open_entry = open_ports_.find(port);
  if (open_entry == open_ports_.end()) return serial_;
  const Row row(record);
  const auto [key, is_new] = open_entry->second.keys.emplace(row.get_key());
  auto& records = current_batch_.ports[port].records;
  if (const auto it = records.find(*key); it != records.end()) {
    it->second = {.row = row, .is_new = it->second.is_new};
  } else {
    records.emplace(*key, PortChanges::Change{.row = row, .is_new = is_new});
  }
  on_change(is_alias(record));
  return serial_;
}

void StateStore::erase_record(const std::string& port, const StoredRecord& record) {
  const auto open_entry = open_ports_.find(port);
  if (open_entry == open_ports_.end()) return;
  const Row row(record);
  const std::string key(row.get_key());
  if (open_entry->second.keys.erase(key) == 0) return;
  ++serial_;  // The writer syncs only for a serial that it has not synced.
  auto& records = current_batch_.ports[port].records;
  if (const auto it = records.find(key); it != records.end() && it->second.is_new) {
    records.erase(it);
  } else {
    records.insert_or_assign(key, PortChanges::Change{.row = row, .is_erased = true});
  }
  on_change(is_alias(record));
}

size_t StateStore::count_pending_changes() const {
  size_t count = 0;
  for (const auto& [port, changes] : current_batch_.ports) count += changes.records.size();
  return count;
}

void StateStore::on_change(bool must_sync) {
  if (must_sync) current_batch_.serial_to_sync = serial_;
  schedule_batch();
}

void StateStore::schedule_batch() {
  if (is_writer_busy_ || current_batch_.ports.empty()) return;
  timer_.set_deadline(current_batch_.serial_to_sync != 0 ? Clock::now() : next_batch_time_);
}

void StateStore::submit_batch() {
  is_writer_busy_ = true;
  next_batch_time_ = Clock::now() + kBatchInterval;
  writer_.post([this, batch = std::exchange(current_batch_, {})]() mutable {
    apply_batch(std::move(batch));
    write_and_report(/*has_batch=*/true);
  });
}

void StateStore::on_progress() {
  progress_event_.clear();
  std::unique_lock lock(mutex_);
  const uint64_t synced_serial = synced_serial_;
  const bool was_recreated = std::exchange(was_recreated_, false);
  if (std::exchange(is_batch_finished_, false)) is_writer_busy_ = false;
  lock.unlock();
  schedule_batch();
  if (was_recreated && on_recreated_) on_recreated_();
  if (synced_serial == confirmed_serial_) return;
  confirmed_serial_ = synced_serial;
  for (const auto& [name, port] : open_ports_) port.on_stored(synced_serial);
}

void StateStore::apply_batch(Batch batch) {
  for (auto& [port, changes] : batch.ports) files_.apply(port, std::move(changes));
  requested_serial_ = std::max(requested_serial_, batch.serial_to_sync);
}

// Returns whether state.db was recreated, or the error message.
std::expected<bool, std::string> StateStore::write_files() {
  if (requested_serial_ == 0) return false;
  try {
    directory_lock_.renew();
    const bool was_recreated = files_.write(/*sync=*/requested_serial_ != written_serial_);
    written_serial_ = requested_serial_;
    if (std::exchange(is_failing_, false)) log_info("the state is being stored again");
    set_write_error("state.db", "");
    return was_recreated;
  } catch (const std::runtime_error& error) {
    set_write_error("state.db", error.what());
    return std::unexpected(error.what());
  }
}

void StateStore::write_and_report(bool has_batch) {
  // After a failure, only the periodic check retries the write.
  const auto result = has_batch && is_failing_ ? false : write_files();
  if (!result && !std::exchange(is_failing_, true)) {
    log_warning(result.error() + "; will retry, and until then a new VF whose guid is \"auto\" " +
                "or \"sm\" stays pending");
  }
  const bool was_recreated = result.value_or(false);
  const std::scoped_lock lock(mutex_);
  if (!has_batch && !was_recreated && synced_serial_ == written_serial_) return;
  synced_serial_ = written_serial_;
  is_batch_finished_ |= has_batch;
  was_recreated_ |= was_recreated;
  progress_event_.raise();
}

}  // namespace madtun
