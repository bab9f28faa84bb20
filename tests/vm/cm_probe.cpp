// Executes librdmacm calls for support/cm_probe.py: one command and one result for each line.
//
// A result omits what differs between two correct runs, such as QP numbers and ephemeral ports.
#include <arpa/inet.h>
#include <infiniband/ib.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <format>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

namespace {

constexpr int kEventTimeoutMs = 30'000;
constexpr uint16_t kFirstEphemeralPort = 32768;

std::string format_result(int result) {
  if (result == 0) return "ok";
  const char* const name = strerrorname_np(errno);
  return name != nullptr ? name : std::format("errno {}", errno);
}

// The host "-" gives AF_UNSPEC, and "GID@PKEY" gives AF_IB in the port space of `id`.
struct ParsedAddress {
  ParsedAddress(const rdma_cm_id* id, const std::string& host, const std::string& port) {
    if (host == "-") return;
    if (const size_t separator = host.find('@'); separator != std::string::npos) {
      sockaddr_ib address{
          .sib_family = AF_IB,
          .sib_pkey =
              htobe16(static_cast<uint16_t>(std::stoi(host.substr(separator + 1), nullptr, 16))),
          .sib_sid = htobe64(uint64_t{id->ps} << 16 | std::stoul(port)),
          .sib_sid_mask = UINT64_MAX};
      inet_pton(AF_INET6, host.substr(0, separator).c_str(), &address.sib_addr);
      std::memcpy(&storage, &address, sizeof address);
      return;
    }
    const addrinfo hints{.ai_flags = AI_NUMERICHOST};
    addrinfo* result = nullptr;
    if (getaddrinfo(host.c_str(), port.c_str(), &hints, &result) != 0)
      throw std::invalid_argument("invalid address " + host);
    std::memcpy(&storage, result->ai_addr, result->ai_addrlen);
    freeaddrinfo(result);
  }
  sockaddr* get() {
    return storage.ss_family != AF_UNSPEC ? reinterpret_cast<sockaddr*>(&storage) : nullptr;
  }

  sockaddr_storage storage{};
};

std::string format_address(const sockaddr* address, uint16_t network_port) {
  std::array<char, NI_MAXHOST> host{'-'};
  getnameinfo(address, sizeof(sockaddr_in6), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  if (address->sa_family == AF_IB)
    inet_ntop(AF_INET6, &reinterpret_cast<const sockaddr_ib*>(address)->sib_addr, host.data(),
              host.size());
  const uint16_t port = be16toh(network_port);
  return std::format("{}/{}", host.data(),
                     port >= kFirstEphemeralPort ? "ephemeral" : std::to_string(port));
}

std::string format_gid(const ibv_gid& gid) {
  return std::format("{:x}:{:x}", be64toh(gid.global.subnet_prefix),
                     be64toh(gid.global.interface_id));
}

std::string format_flow_label(rdma_cm_id* id, uint32_t label) {
  const uint32_t local = be16toh(rdma_get_src_port(id)), peer = be16toh(rdma_get_dst_port(id));
  if (label == ((local * 31 + peer) & 0xfffff)) return "local_port_hash";
  return label == ((peer * 31 + local) & 0xfffff) ? "peer_port_hash" : std::to_string(label);
}

std::string format_ah(rdma_cm_id* id, const ibv_ah_attr& ah) {
  return std::format(
      "dgid={} sgid_index={} flow_label={} hop_limit={} traffic_class={} sl={} dlid={} "
      "static_rate={} is_global={} port_num={}",
      format_gid(ah.grh.dgid), ah.grh.sgid_index, format_flow_label(id, ah.grh.flow_label),
      ah.grh.hop_limit, ah.grh.traffic_class, ah.sl, ah.dlid, ah.static_rate, ah.is_global,
      ah.port_num);
}

std::string format_qp(rdma_cm_id* id, const ibv_qp_attr& qp) {
  return std::format(
      "access={} pkey_index={} qkey={:x} path_mtu={} timeout={} retry_cnt={} rnr_retry={} "
      "min_rnr_timer={} max_rd_atomic={} max_dest_rd_atomic={} {}",
      qp.qp_access_flags, qp.pkey_index, qp.qkey, 128 << qp.path_mtu, qp.timeout, qp.retry_cnt,
      qp.rnr_retry, qp.min_rnr_timer, qp.max_rd_atomic, qp.max_dest_rd_atomic,
      format_ah(id, qp.ah_attr));
}

std::string describe_id(rdma_cm_id* id) {
  std::string text = std::format(
      "device={} local={} peer={} num_paths={}",
      id->verbs != nullptr ? id->verbs->device->name : "-",
      format_address(rdma_get_local_addr(id), rdma_get_src_port(id)),
      // For an id with no route, librdmacm's two command sets differ in the destination.
      id->route.num_paths != 0 ? format_address(rdma_get_peer_addr(id), rdma_get_dst_port(id))
                               : "-",
      id->route.num_paths);
  if (id->route.num_paths == 0) return text;
  const ibv_sa_path_rec& path = *id->route.path_rec;
  return text + std::format(
                    " sgid={} dgid={} flow_label={} hop_limit={} traffic_class={} sl={} mtu={} "
                    "rate={} packet_life_time={} pkey={:x} reversible={} selectors={},{},{}",
                    format_gid(path.sgid), format_gid(path.dgid),
                    format_flow_label(id, be32toh(path.flow_label)), path.hop_limit,
                    path.traffic_class, path.sl, 128 << path.mtu, path.rate, path.packet_life_time,
                    path.pkey, path.reversible, path.mtu_selector, path.rate_selector,
                    path.packet_life_time_selector);
}

std::string describe_transition(rdma_cm_id* id, int state) {
  ibv_qp_attr attributes{.qp_state = static_cast<ibv_qp_state>(state)};
  int mask = 0;
  if (rdma_init_qp_attr(id, &attributes, &mask) != 0) return format_result(-1);
  return std::format("mask={:x} {}", mask, format_qp(id, attributes));
}

std::string describe_qp(rdma_cm_id* id) {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr init_attributes{};
  constexpr int kStandardAttributes = (IBV_QP_DEST_QPN << 1) - 1;
  errno = ibv_query_qp(id->qp, &attributes, kStandardAttributes, &init_attributes);
  return errno != 0 ? format_result(-1) : format_qp(id, attributes);
}

std::string describe_event(const rdma_cm_event& event) {
  const std::string text = std::format("{} status={}", rdma_event_str(event.event), event.status);
  if (event.id->qp_type == IBV_QPT_RC) {
    const rdma_conn_param& parameters = event.param.conn;
    return text + std::format(
                      " private_data_len={} responder_resources={} initiator_depth={} "
                      "flow_control={} retry_count={} rnr_retry_count={} srq={}",
                      parameters.private_data_len, parameters.responder_resources,
                      parameters.initiator_depth, parameters.flow_control, parameters.retry_count,
                      parameters.rnr_retry_count, parameters.srq);
  }
  const rdma_ud_param& parameters = event.param.ud;
  return text + std::format(" private_data_len={} qkey={:x} is_multicast_qp={} {}",
                            parameters.private_data_len, parameters.qkey,
                            parameters.qp_num == 0xffffff, format_ah(event.id, parameters.ah_attr));
}

class Probe {
 public:
  Probe() {
    if (channel_ == nullptr) throw std::runtime_error("no event channel: " + format_result(-1));
    epoll_event entry{.events = EPOLLIN | EPOLLET};
    epoll_ctl(epoll_fd_, EPOLL_CTL_ADD, channel_->fd, &entry);
  }

  std::string execute_command(const std::string& line) {
    std::string command, name;
    std::array<std::string, 4> args;
    std::istringstream(line) >> command >> name >> args[0] >> args[1] >> args[2] >> args[3];
    if (command == "create") {
      const std::map<std::string, rdma_port_space> spaces{
          {"tcp", RDMA_PS_TCP}, {"udp", RDMA_PS_UDP}, {"ipoib", RDMA_PS_IPOIB}};
      return format_result(rdma_create_id(channel_, &ids_[name], nullptr, spaces.at(args[0])));
    }
    if (command == "get_event") return read_event(name);
    if (command == "count_edges") {  // `name` is the timeout in milliseconds.
      epoll_event entry{};
      return std::to_string(epoll_wait(epoll_fd_, &entry, 1, std::stoi(name)));
    }
    if (command == "list_devices") {  // librdmacm then closes the devices that were removed.
      if (ibv_context** const devices = rdma_get_devices(nullptr)) rdma_free_devices(devices);
      return "ok";
    }
    if (command == "destroy_all") {
      while (!ids_.empty()) destroy_id(auto(ids_.begin()->first));
      return "ok";
    }
    if (command == "destroy") return destroy_id(name);
    rdma_cm_id* const id = ids_.at(name);
    if (command == "describe") return describe_id(id);
    if (command == "get_port") return std::to_string(be16toh(rdma_get_src_port(id)));
    if (command == "init_qp_attr") return describe_transition(id, std::stoi(args[0]));
    if (command == "query_qp") return describe_qp(id);
    return format_result(call_librdmacm(command, id, args));
  }

 private:
  static int set_option(rdma_cm_id* id, const std::string& name, int value) {
    auto byte = static_cast<uint8_t>(value);
    if (name == "tos") return rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &byte, 1);
    if (name == "ack_timeout")
      return rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &byte, 1);
    const std::map<std::string, int> flags{{"reuseaddr", RDMA_OPTION_ID_REUSEADDR},
                                           {"afonly", RDMA_OPTION_ID_AFONLY}};
    return rdma_set_option(id, RDMA_OPTION_ID, flags.at(name), &value, sizeof value);
  }

  static int call_librdmacm(const std::string& command, rdma_cm_id* id,
                            const std::array<std::string, 4>& args) {
    if (command == "set_option") return set_option(id, args[0], std::stoi(args[1]));
    if (command == "bind") return rdma_bind_addr(id, ParsedAddress(id, args[0], args[1]).get());
    if (command == "listen") return rdma_listen(id, 0);
    if (command == "resolve_addr") {
      return rdma_resolve_addr(id, ParsedAddress(id, args[0], "0").get(),
                               ParsedAddress(id, args[1], args[2]).get(), std::stoi(args[3]));
    }
    if (command == "resolve_route") return rdma_resolve_route(id, std::stoi(args[0]));
    if (command == "create_qp") {
      ibv_qp_init_attr attributes{.cap = {1, 1, 1, 1, 0}, .qp_type = id->qp_type};
      return rdma_create_qp(id, nullptr, &attributes);
    }
    rdma_conn_param parameters{
        .responder_resources = 2, .initiator_depth = 2, .retry_count = 5, .rnr_retry_count = 6};
    if (command == "connect") return rdma_connect(id, &parameters);
    if (command == "accept") return rdma_accept(id, &parameters);
    if (command == "reject") return rdma_reject(id, "no", 2);
    if (command == "disconnect") return rdma_disconnect(id);
    if (command == "join")
      return rdma_join_multicast(id, ParsedAddress(id, args[0], "0").get(), id);
    if (command == "join_send_only") {
      ParsedAddress group(id, args[0], "0");
      rdma_cm_join_mc_attr_ex attributes{
          RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
          RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, group.get()};
      return rdma_join_multicast_ex(id, &attributes, id);
    }
    if (command == "leave") return rdma_leave_multicast(id, ParsedAddress(id, args[0], "0").get());
    throw std::invalid_argument("unknown command " + command);
  }

  // The id of a CONNECT_REQUEST is stored as `request_name`.
  std::string read_event(const std::string& request_name) {
    pollfd descriptor{channel_->fd, POLLIN, 0};
    if (poll(&descriptor, 1, kEventTimeoutMs) != 1) return "timeout";
    rdma_cm_event* event = nullptr;
    if (rdma_get_cm_event(channel_, &event) != 0) return format_result(-1);
    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) ids_[request_name] = event->id;
    std::string text = describe_event(*event);
    rdma_ack_cm_event(event);
    return text;
  }

  std::string destroy_id(const std::string& name) {
    rdma_cm_id* const id = ids_.at(name);
    ids_.erase(name);
    if (id->qp != nullptr) rdma_destroy_qp(id);
    return format_result(rdma_destroy_id(id));
  }

  rdma_event_channel* channel_ = rdma_create_event_channel();
  int epoll_fd_ = epoll_create1(EPOLL_CLOEXEC);
  std::map<std::string, rdma_cm_id*> ids_;
};

}  // namespace

int main() try {
  Probe probe;
  for (std::string line; std::getline(std::cin, line);)
    std::cout << probe.execute_command(line) << '\n' << std::flush;
  return 0;
} catch (const std::exception& error) {
  std::cerr << "cm_probe: " << error.what() << '\n';
  return 1;
}
