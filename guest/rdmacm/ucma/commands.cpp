#include "guest/rdmacm/ucma/commands.hpp"

#include <infiniband/verbs.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "guest/rdmacm/ucma/attributes.hpp"

namespace madtun::rdmacm {
namespace {

// The smallest accepted size of a structure. An older librdmacm omits the fields after it.
template <class T>
constexpr size_t kMinSize = sizeof(T);
template <>
constexpr size_t kMinSize<rdma_ucm_connect> = offsetof(rdma_ucm_connect, ece);
template <>
constexpr size_t kMinSize<rdma_ucm_accept> = offsetof(rdma_ucm_accept, ece);

// One command, after its header.
struct Call {
  Ucma& ucma;
  ChannelId channel;
  Bytes body;
  size_t response_size;
  Caller& caller;

  // Decodes `body` as the handler's Command, in which omitted fields are zero. If the handler has a
  // CmId parameter, `command.id` must be an id of this channel.
  template <class Command, class... Id>
  int invoke(int (*handler)(const Call&, const Command&, Id&...)) const {
    if (body.size() < kMinSize<Command>) return EINVAL;
    Command command{};
    std::memcpy(&command, body.data(), std::min(body.size(), sizeof command));
    if constexpr (sizeof...(Id) == 0) {
      return handler(*this, command);
    } else {
      CmId* const id = ucma.get_ids().find(command.id);
      if (id == nullptr) return ENOENT;
      if (id->channel != channel) return EINVAL;
      const bool is_destroy = std::is_same_v<Command, rdma_ucm_destroy_id>;
      if (id->stage == CmId::Stage::device_removed && !is_destroy) return ENXIO;
      return handler(*this, command, *id);
    }
  }

  // Calls fill(response) only if the response buffer is valid, so that no result is lost.
  template <class Response, size_t kMinResponseSize = sizeof(Response)>
  int respond(uint64_t address, auto fill) const {
    if (response_size < kMinResponseSize) return ENOSPC;
    const size_t size = std::min(response_size, sizeof(Response));
    void* const buffer = caller.get_memory(address, size);
    if (buffer == nullptr) return EFAULT;
    Response response{};
    const int error = fill(response);
    if (error == 0) std::memcpy(buffer, &response, size);
    return error;
  }
};

// Returns whether the new id uses SIDR, or nullopt if its port space or QP type is unsupported.
std::optional<bool> is_datagram(const rdma_ucm_create_id& command) {
  const PortSpace space{command.ps};
  const bool is_ib = space == PortSpace::ib;
  if (space == PortSpace::tcp || (is_ib && command.qp_type == IBV_QPT_RC)) return false;
  if (space == PortSpace::udp || space == PortSpace::ipoib) return true;
  return is_ib && command.qp_type == IBV_QPT_UD ? std::optional(true) : std::nullopt;
}

int on_create_id(const Call& call, const rdma_ucm_create_id& command) {
  return call.respond<rdma_ucm_create_id_resp>(command.response, [&](auto& response) {
    const std::optional<bool> uses_sidr = is_datagram(command);
    if (!uses_sidr) return EINVAL;
    const CmId id{
        .uid = command.uid, .port_space = PortSpace(command.ps), .is_datagram = *uses_sidr};
    response.id = call.ucma.get_ids().add(id, call.channel).handle;
    return 0;
  });
}

int on_destroy_id(const Call& call, const rdma_ucm_destroy_id& command, CmId& id) {
  return call.respond<rdma_ucm_destroy_id_resp>(command.response, [&](auto& response) {
    response.events_reported = id.events_reported;
    call.ucma.get_ids().erase(id);
    return 0;
  });
}

// The command is written to the new channel, and `command.fd` is a descriptor of the old channel.
int on_migrate_id(const Call& call, const rdma_ucm_migrate_id& command) {
  CmId* const id = call.ucma.get_ids().find(command.id);
  if (id == nullptr) return ENOENT;
  if (id->channel != call.caller.find_channel(static_cast<int>(command.fd))) return EINVAL;
  if (id->stage == CmId::Stage::device_removed) return ENXIO;
  return call.respond<rdma_ucm_migrate_resp>(command.response, [&](auto& response) {
    response.events_reported = id->events_reported;
    call.ucma.get_ids().migrate(*id, call.channel);
    return 0;
  });
}

int on_get_event(const Call& call, const rdma_ucm_get_event& command) {
  constexpr size_t kMinResponseSize = offsetof(rdma_ucm_event_resp, reserved);
  return call.respond<rdma_ucm_event_resp, kMinResponseSize>(command.response, [&](auto& response) {
    const auto event = call.ucma.get_ids().pop_event(call.channel);
    if (event) response = *event;
    return event ? 0 : EAGAIN;
  });
}

int on_bind_ip(const Call& call, const rdma_ucm_bind_ip& command, CmId& id) {
  const auto address = SocketAddress::from_sockaddr(command.addr);
  return address ? call.ucma.bind(id, *address) : EINVAL;
}

int on_resolve_ip(const Call& call, const rdma_ucm_resolve_ip& command, CmId& id) {
  const auto source = SocketAddress::from_sockaddr(command.src_addr);
  const auto destination = SocketAddress::from_sockaddr(command.dst_addr);
  if (!destination || (!source && command.src_addr.sin6_family != AF_UNSPEC)) return EINVAL;
  return call.ucma.resolve_address(id, source, *destination, Milliseconds(command.timeout_ms));
}

int on_bind(const Call& call, const rdma_ucm_bind& command, CmId& id) {
  const auto address = SocketAddress::from_storage(&command.addr, command.addr_size);
  return address && command.reserved == 0 ? call.ucma.bind(id, *address) : EINVAL;
}

int on_resolve_address(const Call& call, const rdma_ucm_resolve_addr& command, CmId& id) {
  const auto source = SocketAddress::from_storage(&command.src_addr, command.src_size);
  const auto destination = SocketAddress::from_storage(&command.dst_addr, command.dst_size);
  if (!destination || (!source && command.src_size != 0) || command.reserved != 0) return EINVAL;
  return call.ucma.resolve_address(id, source, *destination, Milliseconds(command.timeout_ms));
}

int on_resolve_route(const Call& call, const rdma_ucm_resolve_route& command, CmId& id) {
  if (command.timeout_ms == 0) return EINVAL;
  return call.ucma.resolve_route(id, Milliseconds(command.timeout_ms));
}

int on_query_route(const Call& call, const rdma_ucm_query& command, CmId& id) {
  return call.respond<rdma_ucm_query_route_resp, offsetof(rdma_ucm_query_route_resp, ibdev_index)>(
      command.response, [&](auto& route) { return query_route(id, route); });
}

int on_query(const Call& call, const rdma_ucm_query& command, CmId& id) {
  if (command.option == RDMA_USER_CM_QUERY_PATH) {
    return call.respond<QueryPathResponse, offsetof(QueryPathResponse, path_data)>(
        command.response, [&](auto& response) { return query_path(id, response); });
  }
  const bool is_gid_query = command.option == RDMA_USER_CM_QUERY_GID;
  if (!is_gid_query && command.option != RDMA_USER_CM_QUERY_ADDR) return ENOSYS;
  return call.respond<rdma_ucm_query_addr_resp, offsetof(rdma_ucm_query_addr_resp, ibdev_index)>(
      command.response, [&](auto& response) {
        return is_gid_query ? query_gids(id, response) : query_addresses(id, response);
      });
}

int on_init_qp_attr(const Call& call, const rdma_ucm_init_qp_attr& command, CmId& id) {
  return call.respond<ib_uverbs_qp_attr>(command.response, [&](auto& attributes) {
    return init_qp_attr(id, command.qp_state, attributes);
  });
}

int on_listen(const Call& call, const rdma_ucm_listen& command, CmId& id) {
  return call.ucma.listen(id, command.backlog);
}

int on_connect(const Call& /*call*/, const rdma_ucm_connect& command, CmId& id) {
  if (!id.has_device()) return EINVAL;
  return id.device->get_bridge().connect(id, command.conn_param, command.ece);
}

int on_accept(const Call& /*call*/, const rdma_ucm_accept& command, CmId& id) {
  if (!id.has_device()) return EINVAL;
  return id.device->get_bridge().accept(id, command.uid, command.conn_param, command.ece);
}

int on_reject(const Call& /*call*/, const rdma_ucm_reject& command, CmId& id) {
  const uint16_t reason = command.reason != 0 ? command.reason : CmRej::kByConsumer;
  if (reason != CmRej::kByConsumer && reason != CmRej::kVendorOptionNotSupported) return EINVAL;
  if (!id.has_device()) return EINVAL;
  return id.device->get_bridge().reject(id, reason,
                                        {command.private_data, command.private_data_len});
}

int on_disconnect(const Call& /*call*/, const rdma_ucm_disconnect& /*command*/, CmId& id) {
  return id.has_device() ? id.device->get_bridge().disconnect(id) : EINVAL;
}

int on_notify(const Call& /*call*/, const rdma_ucm_notify& command, CmId& id) {
  if (command.event != IBV_EVENT_COMM_EST || !id.has_device()) return EINVAL;
  return id.device->get_bridge().notify_established(id);
}

int on_join_multicast(const Call& call, const rdma_ucm_join_mcast& command, CmId& id) {
  return call.respond<rdma_ucm_create_id_resp>(command.response, [&](auto& response) {
    const auto group = SocketAddress::from_storage(&command.addr, command.addr_size);
    if (!group || command.join_flags >= RDMA_MC_JOIN_FLAG_RESERVED) return EINVAL;
    const bool is_send_only = command.join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
    const auto member = call.ucma.join_multicast(id, *group, command.uid, is_send_only);
    response.id = member.value_or(0);
    return member.error_or(0);
  });
}

int on_join_ip_multicast(const Call& call, const rdma_ucm_join_ip_mcast& command, CmId& id) {
  if (command.addr.sin6_family == AF_IB) return EINVAL;
  rdma_ucm_join_mcast join{.response = command.response,
                           .uid = command.uid,
                           .addr_size = get_sockaddr_size(command.addr.sin6_family),
                           .join_flags = RDMA_MC_JOIN_FLAG_FULLMEMBER};
  std::memcpy(&join.addr, &command.addr, sizeof command.addr);
  return on_join_multicast(call, join, id);
}

// `command.id` is the handle of a multicast member.
int on_leave_multicast(const Call& call, const rdma_ucm_destroy_id& command) {
  return call.respond<rdma_ucm_destroy_id_resp>(command.response, [&](auto& response) {
    const Multicast::Member* const member = call.ucma.get_multicast().find_member(command.id);
    if (member == nullptr) return ENOENT;
    const CmId& id = call.ucma.get_ids().at(member->id_handle);
    if (id.channel != call.channel) return EINVAL;
    if (id.stage == CmId::Stage::device_removed) return ENXIO;
    response.events_reported = call.ucma.get_multicast().leave(command.id);
    return 0;
  });
}

template <class Value>
int read_option(const Call& call, const rdma_ucm_set_option& command, auto setter) {
  if (command.optlen != sizeof(Value)) return EINVAL;
  const void* const bytes = call.caller.get_memory(command.optval, sizeof(Value));
  if (bytes == nullptr) return EFAULT;
  Value value{};
  std::memcpy(&value, bytes, sizeof value);
  return setter(value);
}

// The value is an array of paths, of which the first primary path is used.
int set_path_option(const Call& call, const rdma_ucm_set_option& command, CmId& id) {
  constexpr size_t kMaxSize = size_t{4} << 20;  // The kernel's KMALLOC_MAX_SIZE.
  constexpr size_t kPathSize = sizeof(ib_path_rec_data);
  if (command.optlen == 0 || command.optlen > kMaxSize || command.optlen % kPathSize != 0)
    return EINVAL;
  const auto* const paths =
      static_cast<const uint8_t*>(call.caller.get_memory(command.optval, command.optlen));
  if (paths == nullptr) return EFAULT;
  for (size_t offset = 0; offset < command.optlen; offset += kPathSize) {
    ib_path_rec_data path{};
    std::memcpy(&path, paths + offset, kPathSize);
    if (path.flags == kPrimaryPathFlags)
      return call.ucma.set_path(id, std::bit_cast<PathRecord>(path.path_rec));
  }
  return EINVAL;
}

int on_set_option(const Call& call, const rdma_ucm_set_option& command, CmId& id) {
  if (command.level == RDMA_OPTION_IB && command.optname == RDMA_OPTION_IB_PATH)
    return set_path_option(call, command, id);
  if (command.level != RDMA_OPTION_ID) return ENOSYS;
  switch (command.optname) {
    case RDMA_OPTION_ID_TOS:
      return read_option<uint8_t>(call, command, [&](uint8_t tos) {
        id.tos = tos;
        return 0;
      });
    case RDMA_OPTION_ID_REUSEADDR:
      return read_option<int>(
          call, command, [&](int value) { return call.ucma.set_reuses_address(id, value != 0); });
    case RDMA_OPTION_ID_AFONLY:
      return read_option<int>(call, command,
                              [&](int value) { return call.ucma.set_af_only(id, value != 0); });
    case RDMA_OPTION_ID_ACK_TIMEOUT:
      return read_option<uint8_t>(call, command, [&](uint8_t timeout) {
        if (id.is_datagram) return EINVAL;
        id.ack_timeout = timeout;
        return 0;
      });
    default:
      return ENOSYS;
  }
}

template <auto kHandler>
int dispatch(const Call& call) {
  return call.invoke(kHandler);
}

template <int kError>
int return_error(const Call& /*call*/) {
  return kError;
}

struct CommandHandler {
  uint32_t opcode;
  int (*handle)(const Call&);
};

constexpr CommandHandler kHandlers[] = {
    {RDMA_USER_CM_CMD_GET_EVENT, dispatch<on_get_event>},
    {RDMA_USER_CM_CMD_CREATE_ID, dispatch<on_create_id>},
    {RDMA_USER_CM_CMD_DESTROY_ID, dispatch<on_destroy_id>},
    {RDMA_USER_CM_CMD_MIGRATE_ID, dispatch<on_migrate_id>},
    {RDMA_USER_CM_CMD_BIND_IP, dispatch<on_bind_ip>},
    {RDMA_USER_CM_CMD_RESOLVE_IP, dispatch<on_resolve_ip>},
    {RDMA_USER_CM_CMD_RESOLVE_ROUTE, dispatch<on_resolve_route>},
    {RDMA_USER_CM_CMD_QUERY_ROUTE, dispatch<on_query_route>},
    {RDMA_USER_CM_CMD_INIT_QP_ATTR, dispatch<on_init_qp_attr>},
    {RDMA_USER_CM_CMD_LISTEN, dispatch<on_listen>},
    {RDMA_USER_CM_CMD_CONNECT, dispatch<on_connect>},
    {RDMA_USER_CM_CMD_ACCEPT, dispatch<on_accept>},
    {RDMA_USER_CM_CMD_REJECT, dispatch<on_reject>},
    {RDMA_USER_CM_CMD_DISCONNECT, dispatch<on_disconnect>},
    {RDMA_USER_CM_CMD_NOTIFY, dispatch<on_notify>},
    {RDMA_USER_CM_CMD_SET_OPTION, dispatch<on_set_option>},
    {RDMA_USER_CM_CMD_JOIN_IP_MCAST, dispatch<on_join_ip_multicast>},
    {RDMA_USER_CM_CMD_JOIN_MCAST, dispatch<on_join_multicast>},
    {RDMA_USER_CM_CMD_LEAVE_MCAST, dispatch<on_leave_multicast>},
    {RDMA_USER_CM_CMD_GET_OPTION, return_error<ENOSYS>},  // Also in the kernel.
    {RDMA_USER_CM_CMD_BIND, dispatch<on_bind>},
    {RDMA_USER_CM_CMD_RESOLVE_ADDR, dispatch<on_resolve_address>},
    {RDMA_USER_CM_CMD_QUERY, dispatch<on_query>},
};

}  // namespace

int execute_command(Ucma& ucma, ChannelId channel, Bytes command, Caller& caller) {
  rdma_ucm_cmd_hdr header{};
  if (command.size() < sizeof header) return EINVAL;
  std::memcpy(&header, command.data(), sizeof header);
  const Bytes payload = command.subspan(sizeof header);
  const auto* const handler = std::ranges::find(kHandlers, header.cmd, &CommandHandler::opcode);
  if (handler == std::end(kHandlers) || header.in > payload.size()) return EINVAL;
  return handler->handle({ucma, channel, payload.first(header.in), header.out, caller});
}

}  // namespace madtun::rdmacm
