// A simulated process that contains the ucma layer and uses the test's clock. It writes commands as
// librdmacm does, and stores its MADs in `sent_packets`.
#pragma once

#include <functional>
#include <map>
#include <random>
#include <set>
#include <string_view>

#include "guest/rdmacm/ucma/commands.hpp"

namespace madtun::rdmacm {

sockaddr_in6 make_sockaddr(const char* ip, uint16_t port = 0);
// Returns a RoCE VF with `addresses`, whose physical GID indexes start at 10.
Port make_vf_port(const std::vector<const char*>& addresses);
// Returns an InfiniBand VF with the GID fe80::`guid` at physical index 3. Its P_Keys 0x8020 and
// 0x8010 have the physical indexes 7 and 4, and `addresses` are in the second.
Port make_infiniband_port(uint16_t lid, uint64_t guid, const std::vector<const char*>& addresses);
rdma_ucm_conn_param make_conn_param(uint32_t qpn, std::string_view private_data = {});

// A namespace that is empty until the test adds addresses and routes.
class FakeNetworkStack : public NetworkStack {
 public:
  void add_address(const char* ip, uint32_t interface);
  // `route.prefix_length` is a multiple of 8. The first longest match is used.
  void add_route(const char* ip, const Route& route);

  uint32_t find_interface(const Gid& address, uint32_t preferred) override;
  std::expected<Route, int> find_route(const RouteQuery& query) override;
  NetworkSettings get_settings() override { return settings; }
  int add_membership(const IgmpMembership& membership) override;
  void drop_membership(const IgmpMembership& membership) override;

  NetworkSettings settings;
  int membership_error = 0;
  std::multiset<IgmpMembership> memberships;

 private:
  std::map<Gid, uint32_t> interfaces_;
  std::vector<std::pair<Gid, Route>> routes_;
};

// Records what the ucma layer sends to one VF's service.
class FakeVf : public VfHost {
 public:
  static constexpr Guid kAdapterGuid{0x0102'0304'0506'0708};
  static constexpr AdapterAttributes kAdapter{.device_index = 5, .active_mtu = 3, .ack_delay = 15};

  FakeVf(Port port, const Time& clock) : vf(std::move(port)), clock_(clock) {}

  Time get_time() override { return clock_; }
  const Port& get_port() override { return vf; }
  AdapterAttributes get_adapter_attributes() override { return adapter; }
  void send(const GuestPacket& packet) override { sent_packets.push_back(packet); }
  ClaimResult claim(const ServiceClaim& claim) override;
  void release(const ServiceClaim& claim) override;
  bool resolve_neighbor(const NeighborQuery& query) override;
  void join_group(const Gid& group) override;
  void leave_group(const Gid& group) override;
  void resolve_address(const Gid& address) override { address_requests.push_back(address); }

  Port vf;
  AdapterAttributes adapter = kAdapter;
  std::vector<GuestPacket> sent_packets;
  std::function<ClaimResult(const ServiceClaim&)> on_claim;  // If empty, every claim is accepted.
  std::vector<ServiceClaim> claims;                          // Accepted and not released.
  size_t claim_count = 0;
  bool are_neighbors_known = true;  // If false, lookups are appended to `neighbor_queries`.
  std::vector<NeighborQuery> neighbor_queries;
  std::set<Gid> groups;  // Passed to join_group() and not to leave_group().
  std::vector<Gid> address_requests;

 private:
  const Time& clock_;
};

// It is also its own first VF.
class FakeProcess : public FakeVf, public Host, public Caller {
 public:
  static constexpr uint32_t kResolveTimeoutMs = 2000;

  // Returns the nonzero uid that stands for librdmacm's pointer to `id`.
  static uint64_t make_uid(uint32_t id) { return uint64_t{1} << 32 | id; }

  FakeProcess(Port port, const Time& clock, unsigned seed)
      : FakeVf(std::move(port), clock), random_(seed) {}

  // Each returns zero or an errno.
  template <class Command>
  int write(uint32_t opcode, const Command& command, uint16_t response_size = 0) {
    return write_bytes(opcode, {reinterpret_cast<const uint8_t*>(&command), sizeof command},
                       response_size);
  }
  template <class Command, class Response>
  int write_with_response(uint32_t opcode, Command command, Response& response) {
    command.response = reinterpret_cast<uintptr_t>(&response);
    return write(opcode, command, sizeof response);
  }
  int write_bytes(uint32_t opcode, Bytes body, uint16_t response_size);
  int bind(uint32_t id, const sockaddr_in6& address);
  int listen(uint32_t id, uint32_t backlog = 0);
  int resolve(uint32_t id, const sockaddr_in6& destination, const sockaddr_in6& source = {});
  // These two use the newer commands, which support AF_IB.
  int bind(uint32_t id, const SocketAddress& address);
  int resolve(uint32_t id, const SocketAddress& destination);
  int resolve_route(uint32_t id);
  int connect(uint32_t id, const rdma_ucm_conn_param& parameters);
  int accept(uint32_t id, const rdma_ucm_conn_param& parameters);
  int confirm(uint32_t id) { return accept(id, {}); }
  int disconnect(uint32_t id);
  template <class Value>
  int set_option(uint32_t id, uint32_t name, Value value) {
    return write(RDMA_USER_CM_CMD_SET_OPTION,
                 rdma_ucm_set_option{reinterpret_cast<uintptr_t>(&value), id, RDMA_OPTION_ID, name,
                                     sizeof value});
  }

  // These throw if the command fails.
  uint32_t create_id(PortSpace space = PortSpace::tcp, uint64_t uid = 1);
  // Returns events_reported.
  uint32_t destroy_id(uint32_t id);
  rdma_ucm_query_route_resp query_route(uint32_t id);
  std::optional<rdma_ucm_event_resp> pop_event();

  uint32_t generate_random() override { return static_cast<uint32_t>(random_()); }
  NetworkStack& get_network_stack() override { return network; }
  void on_events_changed(ChannelId changed, bool has_events) override;
  void* get_memory(uint64_t address, size_t size) override;
  // A channel's descriptor is its id.
  ChannelId find_channel(int fd) override { return static_cast<ChannelId>(fd); }

  std::set<ChannelId> readable_channels;  // Updated only by on_events_changed().
  FakeNetworkStack network;

 private:
  std::mt19937 random_;

 public:
  Ucma ucma{*this};
  Device& device = ucma.add_device(*this);
  ChannelId channel = ucma.get_ids().open_channel();  // Commands are written to this channel.
};

}  // namespace madtun::rdmacm
