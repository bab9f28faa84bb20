#include "tests/unit/rdmacm/fake_process.hpp"

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "mad/text.hpp"

namespace madtun::rdmacm {
namespace {

void throw_if_error(int error) {
  if (error != 0) throw std::system_error(error, std::generic_category());
}

}  // namespace

sockaddr_in6 make_sockaddr(const char* ip, uint16_t port) {
  return SocketAddress::from_gid(parse_gid(ip).value(), port).to_sockaddr();
}

Port make_vf_port(const std::vector<const char*>& addresses) {
  Port port{{.link_layer = LinkLayer::ethernet, .state = LinkState::active}, {kRocePkey}};
  port.physical = PhysicalPort{FakeProcess::kAdapterGuid, 2};
  for (const char* address : addresses) {
    port.physical->gid_indexes.emplace_back(static_cast<uint8_t>(10 + port.gids.size()));
    port.gids.push_back({parse_gid(address).value()});
  }
  port.node_guid = port.gids.at(0).gid.guid;
  return port;
}

Port make_infiniband_port(uint16_t lid, uint64_t guid, const std::vector<const char*>& addresses) {
  Port port{{.state = LinkState::active,
             .sm_sl = 1,
             .lid = Lid(lid),
             .sm_lid = Lid(1),
             .subnet_prefix = kDefaultSubnetPrefix,
             .guid = Guid(guid),
             .node_guid = Guid(guid)},
            {Pkey(0x8020), Pkey(0x8010)},
            {{Gid::make(kDefaultSubnetPrefix, Guid(guid))}}};
  port.physical = PhysicalPort{
      FakeVf::kAdapterGuid, 1, {PhysicalGidIndex(3)}, {PhysicalPkeyIndex(7), PhysicalPkeyIndex(4)}};
  if (addresses.empty()) return port;
  port.ip_interface = {Pkey(0x8010),
                       {.mgid = parse_gid("ff12:401b:8010::ffff:ffff").value(),
                        .qkey = 0x0b1b,
                        .sl_flow_hop = 0x3001'2305,
                        .mtu = 0x84,
                        .rate = 0x83,
                        .tclass = 9}};
  for (const char* address : addresses)
    port.ip_interface.addresses.push_back(parse_gid(address).value());
  return port;
}

rdma_ucm_conn_param make_conn_param(uint32_t qpn, std::string_view private_data) {
  rdma_ucm_conn_param parameters{
      .qp_num = qpn, .private_data_len = static_cast<uint8_t>(private_data.size()), .valid = 1};
  std::ranges::copy(private_data, parameters.private_data);
  return parameters;
}

void FakeNetworkStack::add_address(const char* ip, uint32_t interface) {
  const Gid address = parse_gid(ip).value();
  interfaces_[address] = interface;
  add_route(ip, {.interface = interface,
                 .preferred_source = address,
                 .prefix_length = static_cast<uint8_t>(is_ipv4(address) ? 32 : 128),
                 .is_local = true});
}

void FakeNetworkStack::add_route(const char* ip, const Route& route) {
  routes_.emplace_back(parse_gid(ip).value(), route);
}

uint32_t FakeNetworkStack::find_interface(const Gid& address, uint32_t /*preferred*/) {
  return interfaces_.contains(address) ? interfaces_.at(address) : 0;
}

std::expected<Route, int> FakeNetworkStack::find_route(const RouteQuery& query) {
  std::expected<Route, int> best = std::unexpected(ENETUNREACH);
  for (const auto& [prefix, route] : routes_) {
    const size_t byte_count = (is_ipv4(prefix) ? 12 : 0) + route.prefix_length / 8;
    const bool is_match = std::ranges::equal(to_bytes(prefix).first(byte_count),
                                             to_bytes(query.destination).first(byte_count));
    if (!is_match || (query.interface != 0 && query.interface != route.interface)) continue;
    if (!best || route.prefix_length > best->prefix_length) best = route;
  }
  return best;
}

int FakeNetworkStack::add_membership(const IgmpMembership& membership) {
  if (membership_error == 0) memberships.insert(membership);
  return membership_error;
}

void FakeNetworkStack::drop_membership(const IgmpMembership& membership) {
  if (!memberships.extract(membership))
    throw std::logic_error("drop_membership() without add_membership()");
}

int FakeProcess::write_bytes(uint32_t opcode, Bytes body, uint16_t response_size) {
  const rdma_ucm_cmd_hdr header{opcode, static_cast<uint16_t>(body.size()), response_size};
  std::vector<uint8_t> bytes(sizeof header + body.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  std::ranges::copy(body, bytes.begin() + sizeof header);
  return execute_command(ucma, channel, bytes, *this);
}

int FakeProcess::bind(uint32_t id, const sockaddr_in6& address) {
  return write(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{.addr = address, .id = id});
}

int FakeProcess::listen(uint32_t id, uint32_t backlog) {
  return write(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{id, backlog});
}

int FakeProcess::resolve(uint32_t id, const sockaddr_in6& destination, const sockaddr_in6& source) {
  return write(RDMA_USER_CM_CMD_RESOLVE_IP,
               rdma_ucm_resolve_ip{source, destination, id, kResolveTimeoutMs});
}

int FakeProcess::bind(uint32_t id, const SocketAddress& address) {
  rdma_ucm_bind command{.id = id};
  command.addr_size = address.write_storage(&command.addr);
  return write(RDMA_USER_CM_CMD_BIND, command);
}

int FakeProcess::resolve(uint32_t id, const SocketAddress& destination) {
  rdma_ucm_resolve_addr command{.id = id, .timeout_ms = kResolveTimeoutMs};
  command.dst_size = destination.write_storage(&command.dst_addr);
  return write(RDMA_USER_CM_CMD_RESOLVE_ADDR, command);
}

int FakeProcess::resolve_route(uint32_t id) {
  return write(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{id, kResolveTimeoutMs});
}

int FakeProcess::connect(uint32_t id, const rdma_ucm_conn_param& parameters) {
  return write(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{parameters, id});
}

int FakeProcess::accept(uint32_t id, const rdma_ucm_conn_param& parameters) {
  return write(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{make_uid(id), parameters, id});
}

int FakeProcess::disconnect(uint32_t id) {
  return write(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{id});
}

uint32_t FakeProcess::create_id(PortSpace space, uint64_t uid) {
  rdma_ucm_create_id_resp response{};
  throw_if_error(write_with_response(
      RDMA_USER_CM_CMD_CREATE_ID,
      rdma_ucm_create_id{.uid = uid, .ps = static_cast<uint16_t>(space)}, response));
  return response.id;
}

uint32_t FakeProcess::destroy_id(uint32_t id) {
  rdma_ucm_destroy_id_resp response{};
  throw_if_error(
      write_with_response(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{.id = id}, response));
  return response.events_reported;
}

rdma_ucm_query_route_resp FakeProcess::query_route(uint32_t id) {
  rdma_ucm_query_route_resp route{};
  throw_if_error(
      write_with_response(RDMA_USER_CM_CMD_QUERY_ROUTE, rdma_ucm_query{.id = id}, route));
  return route;
}

std::optional<rdma_ucm_event_resp> FakeProcess::pop_event() {
  const bool was_readable = readable_channels.contains(channel);
  rdma_ucm_event_resp event{};
  const int error = write_with_response(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{}, event);
  if (was_readable == (error == EAGAIN))
    throw std::logic_error("GET_EVENT contradicts the reported readiness");
  if (error == EAGAIN) return std::nullopt;
  throw_if_error(error);
  return event;
}

ClaimResult FakeVf::claim(const ServiceClaim& claim) {
  const auto overlaps = [&](const ServiceClaim& other) { return other.overlaps(claim); };
  ++claim_count;
  if (std::ranges::any_of(claims, overlaps)) return ClaimResult::in_use;
  const ClaimResult result = on_claim ? on_claim(claim) : ClaimResult::accepted;
  if (result == ClaimResult::accepted) claims.push_back(claim);
  return result;
}

void FakeVf::release(const ServiceClaim& claim) {
  if (std::erase(claims, claim) != 1)
    throw std::logic_error("release() without a matching claim()");
}

bool FakeVf::resolve_neighbor(const NeighborQuery& query) {
  if (!are_neighbors_known) neighbor_queries.push_back(query);
  return are_neighbors_known;
}

void FakeVf::join_group(const Gid& group) {
  if (!groups.insert(group).second) throw std::logic_error("join_group() for a joined group");
}

void FakeVf::leave_group(const Gid& group) {
  if (groups.erase(group) == 0) throw std::logic_error("leave_group() without join_group()");
}

void FakeProcess::on_events_changed(ChannelId changed, bool has_events) {
  readable_channels.erase(changed);
  if (has_events) readable_channels.insert(changed);
}

void* FakeProcess::get_memory(uint64_t address, size_t /*size*/) {
  return reinterpret_cast<void*>(static_cast<uintptr_t>(address));
}

}  // namespace madtun::rdmacm
