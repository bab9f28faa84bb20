// Fuzzes the commands that a program writes to the RDMA-CM device, and the MADs that it receives.
//
// The process's MADs are looped back, optionally corrupted, so it can be both ends of a connection.
// It has one VF on each link layer, and the steps apply to the current one.
#include <algorithm>
#include <cerrno>
#include <map>

#include "mad/text.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tests/unit/rdmacm/fake_process.hpp"

namespace madtun::fuzz {
namespace {

using rdmacm::ChannelId;
using rdmacm::EventType;

// The first byte of each step selects its type.
enum class UcmaStep : uint8_t {
  command,
  deliver,
  corrupt,
  drop,
  advance_clock,
  swap_channel,
  reopen,
  reply_to_join,
  complete_lookup,
  remove_device,
  swap_vf,
  reply_to_address,
  change_port,
  count
};

constexpr uint64_t kResponseAddress = 1;

class FuzzedProcess : public rdmacm::FakeProcess {
 public:
  FuzzedProcess() : FakeProcess(rdmacm::make_vf_port({"192.0.2.1", "fd00::1"}), clock_, 1) {
    clock_ = {};
    network.add_address("192.0.2.1", 1);
    network.add_route("192.0.2.0", {.interface = 1, .prefix_length = 24});
  }

  // The buffer has exactly `size` bytes, so that the sanitizer detects an overrun.
  void* get_memory(uint64_t address, size_t size) override {
    if (address == 0) return nullptr;
    buffer_ = std::vector<uint8_t>(size, static_cast<uint8_t>(address));
    return buffer_.data();
  }

  void run_step(Input& input) {
    std::vector<GuestPacket>& packets = current_vf_->sent_packets;
    switch (static_cast<UcmaStep>(input.read_byte() % static_cast<uint8_t>(UcmaStep::count))) {
      case UcmaStep::command:
        run_command(input.read_bytes(input.read_struct<Be16>() % 512));
        break;
      case UcmaStep::corrupt:
        if (!packets.empty())
          packets.front().mad.writable_bytes()[input.read_byte()] = input.read_byte();
        break;
      case UcmaStep::deliver:
        if (!packets.empty()) deliver_packet(packets.front());
        [[fallthrough]];
      case UcmaStep::drop:
        if (!packets.empty()) packets.erase(packets.begin());
        break;
      case UcmaStep::advance_clock:
        clock_ += input.read_byte() * 100ms;
        run_expired_timers();
        break;
      case UcmaStep::swap_channel:
        std::swap(channel, other_channel_);
        break;
      case UcmaStep::reply_to_join:
        if (!groups.empty())
          device.get_roce_driver().on_join_reply(Gid(*groups.begin()), input.read_byte() != 0);
        break;
      case UcmaStep::complete_lookup:
        are_neighbors_known = input.read_byte() != 0;
        complete_lookups(input.read_byte() != 0 ? ETIMEDOUT : 0);
        break;
      case UcmaStep::remove_device:
        ucma.on_device_removed(get_current_device());
        break;
      case UcmaStep::swap_vf:
        current_vf_ = current_vf_ == this ? &infiniband_vf_ : this;
        break;
      case UcmaStep::reply_to_address:
        reply_to_addresses(static_cast<ResolveResult>(input.read_byte()));
        break;
      case UcmaStep::change_port:
        change_port(input.read_byte());
        break;
      default:
        ucma.close_channel(std::exchange(channel, ucma.get_ids().open_channel()));
    }
    for (const ChannelId open_channel : {channel, other_channel_}) {
      require(readable_channels.contains(open_channel) == ucma.get_ids().has_events(open_channel),
              "reported readiness equals has_events()");
    }
    require(get_next_deadline() > clock_, "the next deadline is in the future");
  }

  void finish() {
    ucma.close_channel(channel);
    ucma.close_channel(other_channel_);
    complete_lookups(ETIMEDOUT);
    while (get_next_deadline() != kNever) {
      clock_ = get_next_deadline();
      run_expired_timers();
    }
    require(ucma.count_entries() == 0 && claims.empty() && infiniband_vf_.claims.empty() &&
                readable_channels.empty(),
            "no entry, claim or readable channel remains");
    require(groups.empty() && network.memberships.empty(), "no group or membership remains");
  }

 private:
  template <class T>
  static T read_prefix(Bytes bytes) {
    T value{};
    std::ranges::copy(bytes.first(std::min(bytes.size(), sizeof value)),
                      reinterpret_cast<uint8_t*>(&value));
    return value;
  }

  rdmacm::Device& get_current_device() { return current_vf_ == this ? device : infiniband_device_; }
  Time get_next_deadline() {
    return std::min(device.get_next_deadline(), infiniband_device_.get_next_deadline());
  }
  void run_expired_timers() {
    device.run_expired_timers();
    infiniband_device_.run_expired_timers();
  }

  // An SA request is its own response, so corrupting it also sets the status.
  void deliver_packet(GuestPacket packet) {
    MadHeader& header = packet.mad.header();
    if (is_sa(header)) packet.mad.convert_to_response(header.get_status_code());
    if (is_sa(header) && header.attr_id == PathRecord::kAttribute)
      packet.mad.view<SaMad<PathRecord>>().record.dlid = infiniband_vf_.vf.lid;
    get_current_device().receive(packet);
  }

  void reply_to_addresses(ResolveResult result) {
    for (const Gid& address : std::exchange(infiniband_vf_.address_requests, {})) {
      infiniband_device_.get_infiniband_driver().on_address_resolution(
          {address, infiniband_vf_.vf.gids[0].gid, result});
    }
  }

  // Bit 0 means a new tunnel, bit 1 an inactive VF, and bits 2 and 3 select the GID.
  void change_port(uint8_t flags) {
    Port& port = infiniband_vf_.vf;
    port.state = (flags & 2) != 0 ? LinkState::init : LinkState::active;
    port.gids[0].gid = (flags & 4) != 0 ? Gid() : port.make_gid(Guid(1 + (flags & 8)));
    ucma.on_port_changed(infiniband_device_, (flags & 1) != 0);
  }

  void complete_lookups(int error) {
    for (const rdmacm::NeighborQuery& query : std::exchange(neighbor_queries, {}))
      device.get_roce_driver().on_neighbor_result(query, error);
  }

  // Counts events as librdmacm does. librdmacm hangs if its count differs from events_reported.
  void run_command(Bytes bytes) {
    const std::vector command(bytes.begin(), bytes.end());
    if (execute_command(ucma, channel, command, *this) != 0) return;
    const uint32_t opcode = read_prefix<rdma_ucm_cmd_hdr>(command).cmd;
    if (opcode == RDMA_USER_CM_CMD_GET_EVENT) {
      auto event = read_prefix<rdma_ucm_event_resp>(buffer_);
      if (event.event == static_cast<uint32_t>(EventType::multicast_join) ||
          event.event == static_cast<uint32_t>(EventType::multicast_error)) {
        const auto* const member = ucma.get_multicast().find_member(event.id);
        require(member != nullptr, "event.id is an existing multicast member");
        ++member_event_counts_[std::exchange(event.id, member->id_handle)];
      }
      require(ucma.get_ids().find(event.id) != nullptr, "event.id is an existing id");
      if (event.event != static_cast<uint32_t>(EventType::connect_request))
        ++event_counts_[event.id];
    } else if (opcode == RDMA_USER_CM_CMD_LEAVE_MCAST) {
      const auto id = read_prefix<rdma_ucm_destroy_id>(bytes.subspan(sizeof(rdma_ucm_cmd_hdr))).id;
      require(read_prefix<rdma_ucm_destroy_id_resp>(buffer_).events_reported ==
                  member_event_counts_[id],
              "a member's events_reported equals the number of its events read");
    } else if (opcode == RDMA_USER_CM_CMD_LISTEN) {
      listeners_.insert(read_prefix<rdma_ucm_listen>(bytes.subspan(sizeof(rdma_ucm_cmd_hdr))).id);
    } else if (opcode == RDMA_USER_CM_CMD_DESTROY_ID) {
      const auto id = read_prefix<rdma_ucm_destroy_id>(bytes.subspan(sizeof(rdma_ucm_cmd_hdr))).id;
      const uint32_t reported_count =
          read_prefix<rdma_ucm_destroy_id_resp>(buffer_).events_reported;
      // A CONNECT_REQUEST does not identify the listener that it is charged to.
      require(listeners_.contains(id) || reported_count == event_counts_[id],
              "events_reported equals the number of events read");
    }
  }

  static inline Time clock_;  // Static, so that it is initialized before the base class.
  rdmacm::FakeVf infiniband_vf_{rdmacm::make_infiniband_port(8, 1, {"198.51.100.1", "fd01::1"}),
                                clock_};
  rdmacm::Device& infiniband_device_ = ucma.add_device(infiniband_vf_);
  rdmacm::FakeVf* current_vf_ = this;
  ChannelId other_channel_ = ucma.get_ids().open_channel();
  std::vector<uint8_t> buffer_;
  std::map<uint32_t, uint32_t> event_counts_, member_event_counts_;
  std::set<uint32_t> listeners_;
};

template <class Command>
std::string encode_command(uint32_t opcode, const Command& command) {
  const rdma_ucm_cmd_hdr header{opcode, sizeof command, 512};
  const Be16 size(sizeof header + sizeof command);
  return static_cast<char>(UcmaStep::command) + to_byte_string(to_bytes(size)) +
         std::string(reinterpret_cast<const char*>(&header), sizeof header) +
         std::string(reinterpret_cast<const char*>(&command), sizeof command);
}

// The listener is id 1, the client id 2, and the request id 3.
std::string encode_handshake(uint16_t port_space, const char* ip,
                             const std::string& server_command) {
  const std::string create_id = encode_command(RDMA_USER_CM_CMD_CREATE_ID,
                                               rdma_ucm_create_id{1, kResponseAddress, port_space});
  const std::string event =
      encode_command(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{kResponseAddress});
  const std::string deliver(1, static_cast<char>(UcmaStep::deliver));
  const sockaddr_in6 address = rdmacm::make_sockaddr(ip, 80);
  return create_id + create_id +
         encode_command(RDMA_USER_CM_CMD_SET_OPTION,
                        rdma_ucm_set_option{1, 1, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, 4}) +
         encode_command(RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, address, 1}) +
         encode_command(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{1, 1}) +
         encode_command(RDMA_USER_CM_CMD_RESOLVE_IP, rdma_ucm_resolve_ip{{}, address, 2}) +
         static_cast<char>(UcmaStep::reply_to_address) + '\0' + event +
         encode_command(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{2, 1000}) + deliver +
         event +
         encode_command(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{rdmacm::make_conn_param(1), 2}) +
         deliver + event +
         encode_command(RDMA_USER_CM_CMD_QUERY_ROUTE, rdma_ucm_query{kResponseAddress, 3}) +
         encode_command(RDMA_USER_CM_CMD_INIT_QP_ATTR,
                        rdma_ucm_init_qp_attr{kResponseAddress, 3, 2}) +
         server_command + deliver + event +
         encode_command(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{.id = 2}) +
         encode_command(RDMA_USER_CM_CMD_NOTIFY, rdma_ucm_notify{3, 4}) + deliver +
         encode_command(RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{3}) + deliver + event +
         encode_command(RDMA_USER_CM_CMD_DESTROY_ID, rdma_ucm_destroy_id{kResponseAddress, 2}) +
         deliver + static_cast<char>(UcmaStep::swap_channel) +
         encode_command(RDMA_USER_CM_CMD_MIGRATE_ID, rdma_ucm_migrate_id{kResponseAddress, 3, 1}) +
         static_cast<char>(UcmaStep::advance_clock) + '\x40' + event;
}

// Id 1 joins a group twice, and id 2 waits for a neighbour.
std::string encode_multicast_and_removal() {
  const std::string create_id = encode_command(
      RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{1, kResponseAddress, RDMA_PS_UDP});
  const std::string event =
      encode_command(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{kResponseAddress});
  const std::string join = encode_command(
      RDMA_USER_CM_CMD_JOIN_IP_MCAST,
      rdma_ucm_join_ip_mcast{kResponseAddress, 1, rdmacm::make_sockaddr("239.1.2.3"), 1});
  const std::string complete_lookup{static_cast<char>(UcmaStep::complete_lookup), 0, 1};
  return create_id + create_id +
         encode_command(RDMA_USER_CM_CMD_BIND_IP,
                        rdma_ucm_bind_ip{0, rdmacm::make_sockaddr("192.0.2.1"), 1}) +
         join + static_cast<char>(UcmaStep::reply_to_join) + '\1' + join + event +
         encode_command(RDMA_USER_CM_CMD_LEAVE_MCAST, rdma_ucm_destroy_id{kResponseAddress, 1}) +
         complete_lookup +
         encode_command(RDMA_USER_CM_CMD_RESOLVE_IP,
                        rdma_ucm_resolve_ip{{}, rdmacm::make_sockaddr("192.0.2.2"), 2, 1000}) +
         complete_lookup + static_cast<char>(UcmaStep::remove_device) + event + event;
}

// Id 1 joins a group twice and leaves it, across a restart. Id 2 resolves and connects by AF_IB.
std::string encode_infiniband_multicast_and_af_ib() {
  const std::string create_id = encode_command(
      RDMA_USER_CM_CMD_CREATE_ID, rdma_ucm_create_id{1, kResponseAddress, RDMA_PS_UDP});
  const std::string deliver(1, static_cast<char>(UcmaStep::deliver));
  const std::string join = encode_command(
      RDMA_USER_CM_CMD_JOIN_IP_MCAST,
      rdma_ucm_join_ip_mcast{kResponseAddress, 1, rdmacm::make_sockaddr("239.1.2.3"), 1});
  const rdmacm::SocketAddress address{.family = AF_IB,
                                      .gid = parse_gid("fe80::1").value(),
                                      .pkey = Pkey(0x8010),
                                      .service_id = 0x0111'0050,
                                      .service_id_mask = UINT64_MAX};
  rdma_ucm_bind bind{.id = 3};
  bind.addr_size = address.write_storage(&bind.addr);
  rdma_ucm_resolve_addr resolve{.id = 2};
  resolve.dst_size = address.write_storage(&resolve.dst_addr);
  std::string steps =
      create_id + create_id + create_id +
      encode_command(RDMA_USER_CM_CMD_BIND_IP,
                     rdma_ucm_bind_ip{0, rdmacm::make_sockaddr("198.51.100.1"), 1}) +
      join + deliver + static_cast<char>(UcmaStep::change_port) + '\1' +
      encode_command(RDMA_USER_CM_CMD_LEAVE_MCAST, rdma_ucm_destroy_id{kResponseAddress, 1}) +
      join + deliver + deliver + deliver + encode_command(RDMA_USER_CM_CMD_BIND, bind) +
      encode_command(RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{3, 1}) +
      encode_command(RDMA_USER_CM_CMD_RESOLVE_ADDR, resolve) +
      encode_command(RDMA_USER_CM_CMD_SET_OPTION,
                     rdma_ucm_set_option{1, 2, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH,
                                         sizeof(ib_path_rec_data)}) +
      encode_command(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{2, 1000}) + deliver +
      encode_command(RDMA_USER_CM_CMD_CONNECT, rdma_ucm_connect{rdmacm::make_conn_param(1), 2}) +
      deliver;
  for (const uint32_t option :
       {RDMA_USER_CM_QUERY_ADDR, RDMA_USER_CM_QUERY_PATH, RDMA_USER_CM_QUERY_GID})
    steps += encode_command(RDMA_USER_CM_CMD_QUERY, rdma_ucm_query{kResponseAddress, 2, option});
  return steps;
}

}  // namespace

void fuzz_ucma(Bytes bytes) {
  FuzzedProcess process;
  for (Input input(bytes); !input.empty();) process.run_step(input);
  process.finish();
}

Seeds make_ucma_seeds() {
  const std::string swap_vf(1, static_cast<char>(UcmaStep::swap_vf));
  Seeds seeds{encode_multicast_and_removal(), swap_vf + encode_infiniband_multicast_and_af_ib()};
  for (const std::string& server_command :
       {encode_command(RDMA_USER_CM_CMD_ACCEPT, rdma_ucm_accept{1, rdmacm::make_conn_param(2), 3}),
        encode_command(RDMA_USER_CM_CMD_REJECT, rdma_ucm_reject{3, 8})}) {
    seeds.push_back(encode_handshake(RDMA_PS_TCP, "192.0.2.1", server_command));
    seeds.push_back(encode_handshake(RDMA_PS_UDP, "fd00::1", server_command));
    seeds.push_back(swap_vf + encode_handshake(RDMA_PS_TCP, "198.51.100.1", server_command));
    seeds.push_back(swap_vf + encode_handshake(RDMA_PS_UDP, "fd01::1", server_command));
  }
  return seeds;
}

}  // namespace madtun::fuzz
