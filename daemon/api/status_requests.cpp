// `madtun status`, `vf list`, `vf show` and `pci list`.
#include <algorithm>

#include "config/keys.hpp"
#include "daemon/api/doctor/checks.hpp"
#include "daemon/api/requests.hpp"
#include "daemon/api/vf_ownership.hpp"
#include "demux/cm/connection_table.hpp"
#include "tunnel/verbs/verbs.hpp"

namespace madtun {
namespace {

const char* get_link_state_name(const Port& port) {
  if (port.state == LinkState::init) return "init";
  if (port.state == LinkState::armed) return "armed";
  return port.state == LinkState::active ? "active" : "down";
}

std::vector<Pkey> remove_unused_pkeys(std::vector<Pkey> table) {
  std::erase_if(table, [](Pkey pkey) { return !pkey; });
  return table;
}

const char* get_key_state_name(SaTrust::Key key) {
  constexpr const char* kNames[] = {"none", "untried", "accepted", "rejected"};
  return kNames[static_cast<size_t>(key)];
}

// Returns the result of check_sa_trust(), if it has a suggested fix.
OptionalText describe_sa_error(const SaTrust& trust) {
  CheckResults check_results;
  check_sa_trust(trust, {check_results});
  const CheckResult& check_result = check_results.front();
  return check_result.remedy ? check_result.detail + "; " + *check_result.remedy : OptionalText();
}

PortStatus make_port_status(const PortService& service) {
  const Router& router = service.get_router();
  const Port& port = router.get_port();
  const std::vector<Guid>& guids = router.get_guid_table();
  const CmStatus cm = service.get_cm_status();
  const std::string cm_detail = cm.suggested_fix.empty() ? "" : cm.to_string();
  const std::string cm_error = cm.is_fault ? cm_detail : "";
  return {.name = service.get_config().name,
          .device = service.get_port_name().device,
          .number = service.get_port_name().number,
          .link_layer = port.is_roce() ? "ethernet" : "infiniband",
          .state = get_link_state_name(port),
          .guid = port.guid,
          .lid = port.lid,
          .sm_lid = port.sm_lid,
          .pkeys = remove_unused_pkeys(port.pkeys),
          .guid_slots = guids.size(),
          .guid_slots_used = guids.size() - std::ranges::count(guids, Guid()),
          .cm = std::string(cm.state),
          .cm_detail = to_optional_text(cm_detail),
          .detail = to_optional_text(service.get_wire_error().empty() ? cm_error
                                                                      : service.get_wire_error()),
          .connections = router.get_connections().size(),
          .transactions = router.get_transaction_count(),
          .memory_bytes = router.get_memory_budget().used_bytes,
          .max_memory_bytes = router.get_memory_budget().limit,
          .sa_hardened = router.get_sa_trust().is_hardened,
          .sa_key = get_key_state_name(router.get_sa_trust().key),
          .pci = to_optional_text(service.get_identity().pci_address)};
}

VfStatus make_vf_status(const PortService& service, const Vf& vf) {
  const Router& router = service.get_router();
  const Port& port = router.get_port();
  const VfStateInfo& state_info = get_vf_state_info(vf, port);
  VfStatus status{.name = vf.policy.name,
                  .state = std::string(state_info.state),
                  .reason = to_optional_text(state_info.reason),
                  .detail = to_optional_text(state_info.format_detail(vf, port)),
                  .guid = to_optional_id(vf.view.guid),
                  .port = service.get_config().name,
                  .pkeys = remove_unused_pkeys(vf.pkeys.get_table()),
                  .sa_confirmed = !port.is_roce() && !vf.shares_guid() && vf.get_gid(),
                  .attachments = service.get_tunnels().count_attachments(vf.id),
                  .connections = router.get_connections().count_vf_connections(vf.id),
                  .subscriptions = router.count_subscriptions(vf.id),
                  .listeners = vf.listeners.size(),
                  .socket = get_vf_socket_path(service.get_runtime_dir(), vf.policy.name),
                  .origin = service.is_stored(vf) ? "stored" : "file",
                  .memory_bytes = vf.memory->get_used_bytes(),
                  .rdma_cm = vf.policy.rdma_cm,
                  .addresses = vf.view.ip_interface.addresses,
                  .address_pkey = to_optional_id(vf.view.ip_interface.pkey)};
  for (const GidEntry& entry : vf.gids.get_table()) {
    status.gids.push_back({to_optional_id(entry.gid), to_optional_id(entry.vlan)});
  }
  if (!port.gids.empty()) {
    status.adapter_holds =
        vf.get_gid() && std::ranges::count(port.gids, vf.get_gid(), &GidEntry::gid) != 0;
  }
  status.pci = to_optional_text(vf.policy.pci);
  if (vf.policy.has_function() && !port.is_roce()) {
    status.gids = {{port.make_gid(vf.view.guid)}};
    status.sa_confirmed = vf.function_sa_status && vf.function_sa_status->is_known;
    status.adapter_holds = vf.function.port_guid == vf.view.guid && !vf.function.has_stale_driver();
  }
  if (vf.policy.verbs) {
    const VerbsCounters qp = service.get_tunnels().get_verbs_counters(vf.id);
    status.tunnel_qp = {qp.wrong_length, qp.wrong_qp,   qp.wrong_gid,
                        qp.wrong_secret, qp.recoveries, qp.resends};
  }
  return status;
}

VfStatus make_invalid_vf_status(const std::string& name, const std::string& errors) {
  return {.name = name,
          .state = "down",
          .reason = "set_aside",
          .detail = join_error_lines(errors),
          .origin = "stored"};
}

}  // namespace

ServiceStatus handle_query(const SnapshotReader& reader, const StatusRequest& /*request*/) {
  ServiceStatus status;
  const bool is_for_owner = reader.get_scope().is_restricted();
  const auto add_port = [&](const PortService& port) {
    if (is_for_owner) return;
    OptionalText& detail = status.ports.emplace_back(make_port_status(port)).detail;
    if (!detail) detail = describe_sa_error(port.get_router().get_sa_trust());
  };
  const auto add_vf = [&](const PortService& port, const Vf& vf) {
    status.vfs.push_back(make_vf_status(port, vf));
  };
  reader.visit_vfs({.before_vfs = add_port, .on_vf = add_vf});
  const auto config = reader.get_config();
  for (const auto& [name, errors] : config->invalid_vfs) {
    if (!is_for_owner) status.vfs.push_back(make_invalid_vf_status(name, errors));
  }
  fill_ownership(*config, status.vfs);
  return status;
}

// Lists the VFs in order of definition, whereas `status` groups them by port.
VfList handle_query(const SnapshotReader& reader, const VfListRequest& /*request*/) {
  VfList list;
  const auto config = reader.get_config();
  reader.for_each(config->vfs, [&](const Daemon& daemon, const VfConfig& vf_config) {
    const auto location = daemon.find_vf(vf_config.policy.name);
    if (location) list.vfs.push_back(make_vf_status(location->port, location->vf));
  });
  for (const auto& [name, errors] : config->invalid_vfs) {
    list.vfs.push_back(make_invalid_vf_status(name, errors));
  }
  fill_ownership(*config, list.vfs);
  return list;
}

static VfDetails make_vf_details(const Daemon& daemon, const VfShowRequest& request) {
  const Config& config = daemon.get_config();
  const std::string stored_path = get_stored_vfs_path(config.state_dir);
  const VfConfig* const vf_config = config.find_vf(request.vf);
  if (vf_config == nullptr && request.even_set_aside && config.invalid_vfs.contains(request.vf)) {
    return {make_invalid_vf_status(request.vf, config.invalid_vfs.at(request.vf)),
            settings_to_json(*config.find_stored_vf(request.vf)), stored_path};
  }
  if (vf_config == nullptr) throw make_missing_vf_failure(config, request.vf);
  const auto [port, vf] = daemon.get_vf(request.vf);
  VfDetails details{make_vf_status(port, vf), keys_to_json(get_vf_keys(), *vf_config),
                    vf_config->is_stored ? stored_path : config.path};
  const Time now = Clock::now();
  for (const Tunnels::Process& process : port.get_tunnels().list_processes(vf.id)) {
    details.attached.push_back(
        {process.pid, process.uid, process.gid, (now - process.attached_at) / 1s});
  }
  return details;
}

VfDetails handle_query(const SnapshotReader& reader, const VfShowRequest& request) {
  VfDetails details =
      reader.read_snapshot([&](const Daemon& daemon) { return make_vf_details(daemon, request); });
  fill_ownership(*reader.get_config(), std::span(&details, 1));
  return details;
}

void handle_command(Daemon& daemon, const PciListRequest& /*request*/,
                    const ControlConnectionPtr& client) {
  daemon.get_functions().send_list(client);
}

}  // namespace madtun
