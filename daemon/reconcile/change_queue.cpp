#include "daemon/reconcile/change_queue.hpp"

#include <systemd/sd-daemon.h>

#include <algorithm>
#include <filesystem>
#include <ranges>
#include <utility>

#include "config/identities.hpp"
#include "config/value.hpp"
#include "control/messages.hpp"
#include "daemon/reconcile/identity_sync.hpp"
#include "daemon/reconcile/vf_warnings.hpp"
#include "daemon/runtime/log.hpp"
#include "daemon/state/write_errors.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

// Notifies systemd that a reload is in progress, for the lifetime of the object.
struct ReloadNotice {
  ReloadNotice() {
    const auto now = std::to_string(Clock::now().time_since_epoch() / 1us);
    sd_notify(0, ("RELOADING=1\nMONOTONIC_USEC=" + now).c_str());
  }
  ~ReloadNotice() { sd_notify(0, "READY=1"); }
};

Author get_author(const ControlConnectionPtr& client) {
  return client ? Author{client->credentials} : Author();
}

}  // namespace

Failure make_missing_vf_failure(const Config& config, const std::string& name) {
  constexpr size_t kMaxListed = 8;
  if (config.invalid_vfs.contains(name)) {
    return {Failure::kSetAside,
            "the stored VF is set aside: " + join_error_lines(config.invalid_vfs.at(name))};
  }
  std::string names;
  for (size_t index = 0; index < config.vfs.size() && index <= kMaxListed; ++index) {
    names += (index == 0 ? "; there are " : ", ") +
             (index < kMaxListed ? config.vfs[index].policy.name : "...");
  }
  return {Failure::kNotFound, "no VF is named " + quote_text(name) + names};
}

void ChangeQueue::stop() {
  worker_.stop();
  is_stopping_ = true;
  refresh_identities();
  const Config& config = get_config();
  if (store_records() || config.identities.empty()) return;
  try {
    // The log may then hold the only copy.
    log_warning("the stored VFs were: " + format_vf_records(config.stored, config.identities, ""));
  } catch (const std::runtime_error& error) {
    log_warning(error.what());
  }
}

// Updates the active identities from the ports.
void ChangeQueue::refresh_identities() {
  VfIdentities identities = get_config().identities;
  record_devices(identities, get_config(), reconciler_);
  worker_.for_each_on_loop(find_sm_identities(identities, get_config()), [&](VfIdentity* identity) {
    read_router_guid(ports_.find_vf(identity->name), *identity);
  });
  if (identities == get_config().identities) return;
  Config config = get_config();
  const bool has_new_guids = replace_reserved_guids(identities, config.identities);
  config.identities = std::move(identities);
  is_write_pending_ = true;
  if (!has_new_guids || is_stopping_) return reconciler_.replace_config(std::move(config));
  assign_identities_now(config);
  reconciler_.apply(std::move(config), Author());
}

// Assigns the identities of a new configuration. A VF whose `guid` changes to "auto" or "sm" keeps
// its GUID, unless the SA refuses that as a duplicate: it then belongs to another port.
void ChangeQueue::assign_new_identities(Config& config, const std::set<std::string>& changed_vfs) {
  std::set<std::string_view> assigned_names;
  for (const VfConfig& vf : config.vfs) {
    if (vf.policy.has_assigned_guid()) assigned_names.insert(vf.policy.name);
  }
  auto changing = config.identities | std::views::filter([&](const VfIdentity& identity) {
                    return !identity.is_guid_assigned && assigned_names.contains(identity.name);
                  });
  for (VfIdentity& identity : changing) {
    worker_.run_on_loop([&] {
      const auto location = ports_.find_vf(identity.name);
      if (location && location->vf.inactive_reason == InactiveReason::duplicate_guid)
        identity.guid = generate_guid();
    });
  }
  assign_identities_now(config, changed_vfs);
}

// Writes the active configuration's records. The first of consecutive errors is logged.
std::expected<void, std::string> ChangeQueue::store_records() {
  try {
    store_.write(get_config());
    is_write_pending_ = is_write_failing_ = false;
    set_write_error("vfs.json", "");
    return {};
  } catch (const std::runtime_error& error) {
    const std::string message =
        error.what() + std::string("; a restart would undo the latest changes to the VFs' records");
    set_write_error("vfs.json", message);
    if (!std::exchange(is_write_failing_, true)) log_warning(message);
    is_write_pending_ = true;
    return std::unexpected(message);
  }
}

// The timer runs only while a write is pending or the SM can change a GUID.
void ChangeQueue::schedule_sync() {
  const Config& config = get_config();
  const auto depends_on_sm = [&](const VfIdentity& identity) {
    return can_sm_change_guid(identity, config);
  };
  if (!is_write_pending_ && std::ranges::none_of(config.identities, depends_on_sm)) return;
  worker_.run_on_loop([this] { sync_timer_.set_deadline(Clock::now() + kSyncInterval); });
}

void ChangeQueue::sync_identities() {
  refresh_identities();
  if (is_write_pending_) std::ignore = store_records();
  schedule_sync();
}

void ChangeQueue::post_sync(bool must_write) {
  try {
    worker_.post([this, must_write] {
      is_write_pending_ |= must_write;
      sync_identities();
    });
  } catch (const std::runtime_error&) {
    // The queue is full, and each queued change also writes the records.
    sync_timer_.set_deadline(Clock::now() + kSyncInterval);
  }
}

// Also refreshes the identities. Returns false after an error, which is logged.
bool ChangeQueue::remove_expired_vfs() {
  refresh_identities();
  try {
    StoredChange change;
    for (const StoredVf& vf : get_config().stored) {
      if (leases_.has_expired(vf)) change.removed.insert(vf.name);
    }
    if (!change.removed.empty()) {
      Config config = change_stored_vfs(get_config(), change);
      assign_new_identities(config);
      reconciler_.apply(std::move(config), {.cause = "at the exit of its process"});
      is_write_pending_ = true;
      schedule_sync();
    }
    leases_.retain_only(get_config().stored);
    return true;
  } catch (const std::runtime_error& error) {
    log_warning(std::string("cannot delete the VFs of a process that has exited: ") + error.what());
    return false;
  }
}

void ChangeQueue::post_lease_check() {
  lease_source_.set_enabled(false);
  try {
    worker_.post([this] {
      const Duration delay = remove_expired_vfs() ? 0s : kSyncInterval;
      worker_.run_on_loop([&] { lease_timer_.set_deadline(Clock::now() + delay); });
    });
  } catch (const std::runtime_error&) {  // The queue is full.
    lease_timer_.set_deadline(Clock::now() + kSyncInterval);
  }
}

// The paths are checked on the worker. Each missing socket takes one step on the routing thread.
void ChangeQueue::restore_sockets() {
  const Config& config = get_config();
  // If the directory was replaced, no process listens on any socket in it.
  const bool is_new_directory = runtime_lock_.renew();
  size_t restored_count = 0;
  const auto restore_socket = [&](const fs::path& path, const auto& recreate) {
    std::error_code ignored;
    if (!is_new_directory && fs::is_socket(fs::symlink_status(path, ignored))) return;
    try {
      make_directories(path.parent_path());
      worker_.run_on_loop(recreate);
      ++restored_count;
    } catch (const std::system_error& error) {
      log_warning(error.what());  // Not fatal, so that the VF can still be deleted.
    }
  };
  for (const ClientRole role : kClientRoles) {
    restore_socket(get_control_socket_path(config.runtime_dir, role),
                   [&] { recreate_control_socket_(role); });
  }
  for (const VfConfig& vf : config.vfs) {
    restore_socket(get_vf_socket_path(config.runtime_dir, vf.policy.name), [&] {
      const auto location = ports_.find_vf(vf.policy.name);
      if (location) location->port.get_tunnels().recreate_socket(location->vf.id);
    });
  }
  if (restored_count == 0) return;
  set_socket_owners(config, config);
  log_warning("deleted sockets in " + config.runtime_dir +
              " were recreated: " + std::to_string(restored_count));
}

// Writes vfs.json first, and reverts it if the change cannot be applied.
Changes ChangeQueue::store_and_apply(Config config, const std::set<std::string>& names,
                                     const Author& author) {
  restore_sockets();
  store_.require_unchanged();
  record_devices(config.identities, config, reconciler_);
  store_.write(config);
  Changes result;
  try {
    result = reconciler_.apply(std::move(config), author, names);
  } catch (const std::runtime_error&) {
    std::ignore = store_records();
    schedule_sync();
    throw;
  }
  result.warnings.append_range(collect_vf_warnings(names, ports_, worker_));
  schedule_sync();
  return result;
}

Config ChangeQueue::read_reloaded_config(std::optional<VfRecords> changed_records) {
  const Config& active = get_config();
  Config config = read_config(active.path);
  if (config.is_file_empty && !active.is_file_empty) {
    throw ConfigError(config.path +
                      ": the file is empty; to reset every key and remove its VFs, write [vf]");
  }
  if (config.runtime_dir != active.runtime_dir || config.state_dir != active.state_dir)
    throw ConfigError(config.path + ": runtime_dir and state_dir change only with a restart");
  if (config.history_mib != active.history_mib)
    throw ConfigError(config.path + ": history_mib changes only with a restart");
  config.identities = active.identities;
  if (changed_records) merge_identities(config.identities, changed_records->identities);
  config =
      complete_config(std::move(config), changed_records ? changed_records->stored : active.stored);
  assign_new_identities(config);
  return config;
}

Changes ChangeQueue::apply_reload(const Author& author) {
  const ReloadNotice notice;
  try {
    restore_sockets();
    remove_expired_vfs();
    std::optional<VfRecords> changed_records = store_.read_external_change();
    const bool has_external_change = changed_records.has_value();
    Changes result = reconciler_.apply(read_reloaded_config(std::move(changed_records)), author);
    if (has_external_change) store_.accept_external_change();
    remove_expired_vfs();  // A restored vfs.json may have old leases.
    if (const auto stored = store_records(); !stored) result.warnings.push_back(stored.error());
    schedule_sync();
    worker_.run_on_loop([this] { last_reload_ = {true, get_unix_time()}; });
    log_info("reloaded " + get_config().path);
    return result;
  } catch (const std::runtime_error& error) {
    worker_.run_on_loop([this] { last_reload_ = {false, get_unix_time()}; });
    log_warning(std::string("not reloaded: ") + error.what());
    throw;
  }
}

void ChangeQueue::reload(const ControlConnectionPtr& client, bool is_dry_run) {
  worker_.post(client, [this, is_dry_run, author = get_author(client)] {
    if (!is_dry_run) return apply_reload(author);
    refresh_identities();
    return reconciler_.dry_run(read_reloaded_config(store_.read_external_change()), {});
  });
}

Changes ChangeQueue::apply_change(const StoredChange& change, bool is_dry_run,
                                  const Author& author) {
  const std::set<std::string> names = change.get_validated_names();
  Config config = change_stored_vfs(get_config(), change);
  assign_new_identities(config, names);
  return is_dry_run ? reconciler_.dry_run(std::move(config), names)
                    : store_and_apply(std::move(config), names, author);
}

void ChangeQueue::change_vfs(MakeChange make_change, const ControlConnectionPtr& client,
                             bool is_dry_run) {
  worker_.post(client,
               [this, make = std::move(make_change), is_dry_run, author = get_author(client)] {
                 remove_expired_vfs();
                 return apply_change(make(get_config()), is_dry_run, author);
               });
}

// The lease is created last, when the VFs' names, which start with its name, have been validated.
void ChangeQueue::lease_vfs(MakeChange make_change, const ControlConnectionPtr& client) {
  worker_.post(client, [this, make = std::move(make_change), process = client->credentials] {
    remove_expired_vfs();
    const StoredChange change = make(get_config());
    VfLease result{apply_change(change, /*is_dry_run=*/false, Author{process})};
    for (const StoredVf& vf : change.written) result.vfs.push_back(vf.name);
    try {
      result.fifo = leases_.create_lease(change.written.front().lease, process.pid,
                                         get_config().control_group);
    } catch (const std::runtime_error&) {
      remove_expired_vfs();
      throw;
    }
    return result;
  });
}

void ChangeQueue::set_suspended(const std::string& name, bool is_suspended,
                                const ControlConnectionPtr& client) {
  const auto apply_suspension = [this, name, is_suspended, author = get_author(client)] {
    refresh_identities();
    Config config = get_config();
    if (config.find_vf(name) == nullptr && config.find_stored_vf(name) == nullptr) {
      throw make_missing_vf_failure(config, name);
    }
    config.warnings.clear();
    get_or_add_identity(config, name).suspended = is_suspended;
    assign_identities_now(config);
    Changes result = reconciler_.apply(std::move(config), author);
    const auto stored = store_records();
    schedule_sync();
    // Storing the suspension is part of this command, so a failure is an error, not a warning.
    if (!stored) {
      throw std::runtime_error("vf " + name + (is_suspended ? " is suspended" : " is resumed") +
                               ", but " + stored.error());
    }
    return result;
  };
  worker_.post(client, apply_suspension, Worker::Priority::urgent);
}

}  // namespace madtun
