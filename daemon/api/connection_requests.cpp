// The requests that list a VF's connections, service claims and multicast groups.
#include <algorithm>

#include "daemon/api/requests.hpp"
#include "demux/cm/connection_table.hpp"
#include "demux/sa/records/registrations.hpp"
#include "history/entry.hpp"
#include "history/query.hpp"
#include "mad/names.hpp"

namespace madtun {

static OptionalText find_port_space_name(uint64_t service_id) {
  const std::optional<PortSpace> space = get_port_space(service_id);
  return space ? get_port_space_name(*space) : OptionalText();
}

static std::optional<uint16_t> find_server_port(uint64_t service_id) {
  return get_port_space(service_id) ? get_service_port(service_id) : std::optional<uint16_t>();
}

// The list is paginated, to bound the size of a reply. It is sorted by a key of 16 bits of the port
// index, 16 bits of the VF ID and the 32-bit wire ID. A page can therefore resume after a
// connection that was closed, and can skip a VF outside its key range in constant time.
static std::vector<uint64_t> collect_page_keys(const SnapshotReader& reader,
                                               const ConnectionsRequest& request,
                                               size_t page_size) {
  std::vector<uint64_t> keys;
  uint64_t port_key = 0;
  uint64_t max_key = UINT64_MAX;  // No higher key can be on this page.
  const auto add_keys = [&](const PortService& port, const Vf& vf) {
    const uint64_t vf_key = port_key | uint64_t{static_cast<uint16_t>(vf.id)} << 32;
    if ((vf_key | UINT32_MAX) <= request.after || vf_key > max_key) return;
    port.get_router().get_connections().for_each_in_vf(vf.id, [&](const Connection& connection) {
      const uint64_t key = vf_key | connection.wire_id.value();
      if (key > request.after) keys.push_back(key);
    });
    if (keys.size() < page_size) return;
    std::ranges::nth_element(keys, keys.begin() + (page_size - 1));
    keys.resize(page_size);
    max_key = keys.back();
  };
  const auto advance_port_key = [&](const PortService&) { port_key += uint64_t{1} << 48; };
  reader.visit_vfs({.on_vf = add_keys, .after_vfs = advance_port_key}, request.vf);
  std::ranges::sort(keys);
  return keys;
}

ConnectionPage handle_query(const SnapshotReader& reader, const ConnectionsRequest& request) {
  constexpr size_t kRowsPerPage = 4096;
  const std::vector<uint64_t> keys = collect_page_keys(reader, request, kRowsPerPage);
  ConnectionPage page;
  reader.for_each(keys, [&](const Daemon& daemon, uint64_t key) {
    if (key >> 48 >= daemon.get_ports().size()) return;
    const PortService& port = *daemon.get_ports()[key >> 48];
    const Router& router = port.get_router();
    const Connection* const connection =
        router.get_connections().find_by_wire_id(CommId(static_cast<uint32_t>(key)));
    if (connection == nullptr) return;
    const Vf& vf = *router.get_vfs().find(connection->vf);  // The wire ID may have been reused.
    if (reader.get_scope().contains(vf.policy.instance))
      page.connections.push_back(
          make_connection_status(port.make_connection_entry(vf, *connection)));
  });
  if (keys.size() == kRowsPerPage) page.more_after = keys.back();
  return page;
}

// A deleted VF's connections stay in the history, so an operator may name such a VF.
ClosedConnectionList handle_query(const SnapshotReader& reader,
                                  const ClosedConnectionsRequest& request) {
  const VfScope& scope = reader.get_scope();
  const auto require_vf = [&](const Daemon& daemon) {
    if (!request.vf.empty()) daemon.get_vf(request.vf, scope);
  };
  if (scope.is_restricted()) reader.read_snapshot(require_vf);
  const HistoryReader history =
      reader.read_snapshot([](const Daemon& daemon) { return daemon.get_tracer().get_reader(); });
  ClosedConnectionList list = list_closed_connections(history, request.vf, scope);
  if (!list.has_vf) reader.read_snapshot(require_vf);
  return list;
}

// A wildcard for one address family is formatted as by ss: 0.0.0.0 or ::.
static std::optional<Gid> get_claim_address(const ServiceClaim& claim) {
  if (claim.address || claim.families == ServiceClaim::kIpv6) return claim.address;
  return claim.families == ServiceClaim::kIpv4 ? kAnyIpv4 : std::optional<Gid>();
}

ClaimList handle_query(const SnapshotReader& reader, const ClaimsRequest& request) {
  ClaimList list;
  const auto add_claims = [&](const PortService& port, const Vf& vf) {
    for (const ServiceClaim& claim : port.get_router().get_service_claims(vf.id)) {
      list.claims.push_back({vf.policy.name, format_hex(claim.service_id, 16),
                             get_claim_address(claim), find_port_space_name(claim.service_id),
                             find_server_port(claim.service_id)});
    }
  };
  reader.visit_vfs({.on_vf = add_claims}, request.vf);
  return list;
}

static GroupStatus make_group_status(const SaRegistration& group, const Vf& vf) {
  // The bits of MCMemberRecord:JoinState, least significant first.
  constexpr const char* kJoinStates[] = {"full", "non_member", "send_only_non_member",
                                         "send_only_full"};
  GroupStatus status{
      .vf = vf.policy.name,
      .mgid = group.get_mgid(),
      .mlid =
          format_hex(group.restore_request.view<SaMad<McMemberRecord>>().record.mlid.value(), 4),
      .pkey = group.pkey,
      .state = group.state == SaRegistration::State::registered ? "joined" : "rejoining"};
  if (vf.policy.suspended) status.state = "suspended";
  for (size_t bit = 0; bit < std::size(kJoinStates); ++bit) {
    if ((group.join_state >> bit & 1) != 0) status.join_state.emplace_back(kJoinStates[bit]);
  }
  return status;
}

GroupList handle_query(const SnapshotReader& reader, const GroupsRequest& request) {
  GroupList list;
  const auto add_groups = [&](const PortService& port, const Vf& vf) {
    const SaRegistrations::Records* const records =
        port.get_router().get_registrations().find_records(vf.id);
    if (records == nullptr) return;
    for (const auto& [key, registration] : *records) {
      if (registration.get_attribute() != McMemberRecord::kAttribute) continue;
      list.groups.push_back(make_group_status(registration, vf));
    }
  };
  reader.visit_vfs({.on_vf = add_groups}, request.vf);
  return list;
}

}  // namespace madtun
