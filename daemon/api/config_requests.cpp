// `madtun reload`, `run`, and the `madtun vf` commands that change, suspend or export VFs.
#include <unistd.h>

#include <algorithm>

#include "config/keys.hpp"
#include "config/per_port_vfs.hpp"
#include "config/value.hpp"
#include "config/vf_file.hpp"
#include "daemon/api/requests.hpp"
#include "daemon/reconcile/identity_sync.hpp"

namespace madtun {
namespace {

void reject_vf_defined_in_file(const Config& config, const std::string& name, const char* code) {
  const VfConfig* const vf = config.find_vf(name);
  if (vf == nullptr || vf->is_stored) return;
  throw Failure(code, "vf " + name + " is defined in " + config.path +
                          "; change it there and run madtun reload");
}

const StoredVf& get_stored_vf(const Config& config, const std::string& name) {
  if (const StoredVf* vf = config.find_stored_vf(name)) return *vf;
  reject_vf_defined_in_file(config, name, Failure::kDefinedInFile);
  throw make_missing_vf_failure(config, name);
}

void reject_existing_vf(const Config& config, const std::string& name, const char* suggested_fix) {
  reject_vf_defined_in_file(config, name, Failure::kExists);
  if (config.find_stored_vf(name) == nullptr) return;
  throw Failure(Failure::kExists, "vf " + name + " exists already; " + suggested_fix);
}

}  // namespace

void handle_command(Daemon& daemon, const ReloadRequest& request,
                    const ControlConnectionPtr& client) {
  daemon.get_change_queue().reload(client, request.dry_run);
}

void handle_command(Daemon& daemon, const VfAddRequest& request,
                    const ControlConnectionPtr& client) {
  const auto make_change = [request](const Config& config) {
    reject_existing_vf(config, request.vf, "use madtun vf set");
    return StoredChange{.written = {{request.vf, request.settings}}};
  };
  daemon.get_change_queue().change_vfs(make_change, client);
}

void handle_command(Daemon& daemon, const VfLeaseRequest& request,
                    const ControlConnectionPtr& client) {
  const Credentials& process = client->credentials;
  auto settings = request.settings;
  settings.emplace("managed_by", "run:" + std::to_string(process.pid));
  // A member of control_group could not otherwise connect to the VFs.
  if (process.uid != 0 && process.uid != geteuid())
    settings.emplace("owner", std::to_string(process.uid));
  const auto make_change = [lease = request.lease, settings](const Config& config) {
    if (!lease.empty() && std::ranges::contains(config.stored, lease, &StoredVf::lease))
      throw Failure(Failure::kExists, "another process has the name " + quote_text(lease));
    StoredChange change{.written = make_per_port_vfs(config, lease, settings)};
    for (const StoredVf& vf : change.written)
      reject_existing_vf(config, vf.name, "use another --name");
    return change;
  };
  daemon.get_change_queue().lease_vfs(make_change, client);
}

void handle_command(Daemon& daemon, const VfSetRequest& request,
                    const ControlConnectionPtr& client) {
  const auto make_change = [request](const Config& config) {
    reject_vf_defined_in_file(config, request.vf, Failure::kDefinedInFile);
    StoredVf vf = get_stored_vf(config, request.vf);
    for (const std::string& key : split_list(request.unset)) {
      // An unknown key is added to the settings, so that validation rejects it.
      const bool is_known = std::ranges::count(get_vf_keys(), key, &Key<VfConfig>::name) != 0;
      if (vf.settings.erase(key) == 0 && !is_known) vf.settings[key] = "";
    }
    for (const auto& [key, value] : request.settings) vf.settings[key] = value;
    vf.has_migrated_pkeys &= vf.settings.contains("pkeys") && !request.settings.contains("pkeys");
    return StoredChange{.written = {vf}};
  };
  daemon.get_change_queue().change_vfs(make_change, client);
}

void handle_command(Daemon& daemon, const VfDelRequest& request,
                    const ControlConnectionPtr& client) {
  const auto make_change = [request](const Config& config) {
    StoredChange change{.removed = {std::from_range, request.more_vfs}};
    change.removed.insert(request.vf);
    for (const std::string& name : change.removed) {
      if (config.find_stored_vf(name) != nullptr) continue;
      reject_vf_defined_in_file(config, name, Failure::kDefinedInFile);
      const bool is_absent = std::ranges::contains(config.identities, name, &VfIdentity::name);
      if (!is_absent && !request.if_exists) throw make_missing_vf_failure(config, name);
    }
    return change;
  };
  daemon.get_change_queue().change_vfs(make_change, client);
}

void handle_command(Daemon& daemon, const VfSuspendRequest& request,
                    const ControlConnectionPtr& client) {
  daemon.get_change_queue().set_suspended(request.vf, true, client);
}

void handle_command(Daemon& daemon, const VfResumeRequest& request,
                    const ControlConnectionPtr& client) {
  daemon.get_change_queue().set_suspended(request.vf, false, client);
}

void handle_command(Daemon& daemon, const VfApplyRequest& request,
                    const ControlConnectionPtr& client) {
  // The body may be megabytes long, so the routing thread must not copy it.
  auto make_change = [request, text = std::move(client->body)](const Config& config) {
    return read_vf_file(text, request.path, request.prune, config);
  };
  daemon.get_change_queue().change_vfs(std::move(make_change), client, request.dry_run);
}

VfExport handle_query(const SnapshotReader& reader, const VfExportRequest& /*request*/) {
  Config config = *reader.get_config();
  reader.for_each(find_sm_identities(config.identities, config),
                  [](const Daemon& daemon, VfIdentity* identity) {
                    read_router_guid(daemon.find_vf(identity->name), *identity);
                  });
  return export_vfs(config);
}

}  // namespace madtun
