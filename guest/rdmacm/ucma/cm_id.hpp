// An rdma_cm_id: RDMA-CM's counterpart of a socket.
#pragma once

#include <set>

#include "guest/rdmacm/cm/connection.hpp"
#include "guest/rdmacm/ucma/addresses.hpp"
#include "guest/rdmacm/ucma/port_table.hpp"

namespace madtun::rdmacm {

class Device;

// The default Q_Key of a datagram QP, except in RDMA_PS_IPOIB.
inline constexpr uint32_t kUdpQkey = 0x01234567;

struct CmId {
  //   idle --> bound --> addr_query --> addr_resolved --> route_query --> route_resolved -->
  //              |                                                      connect --> disconnected
  //              '--> listening, whose requests begin in `connect`
  enum class Stage : uint8_t {
    idle,
    bound,
    listening,
    addr_query,
    addr_resolved,
    route_query,
    route_resolved,
    connect,  // Connection::state has the details.
    disconnected,
    device_removed,  // From any stage with a device. The id can only be destroyed.
  };

  uint32_t handle = 0;
  ChannelId channel{};  // `none` until the program reads the id's CONNECT_REQUEST.
  uint64_t uid = 0;     // librdmacm's pointer. While it is zero, the id receives no events.
  PortSpace port_space{};
  bool is_datagram = false;
  Stage stage = Stage::idle;
  // librdmacm waits for exactly this many acknowledgements before it frees the id.
  uint32_t events_reported = 0;

  SocketAddress source;
  SocketAddress destination;
  std::optional<Binding> binding;
  Device* device = nullptr;  // Null until the id has a source address.
  Path path;
  Connection* connection = nullptr;  // Null before Stage::connect.

  uint32_t qkey = 0;                     // Zero until the program has been given one.
  std::set<uint32_t> multicast_members;  // Their handles.

  uint32_t backlog = 0;
  uint32_t queued_request_count = 0;

  bool reuses_address = false;
  std::optional<bool> is_af_only;
  std::optional<uint8_t> tos;
  std::optional<uint8_t> ack_timeout;

  bool has_device() const { return device != nullptr; }
  // `address` is `source` or `destination`.
  uint64_t get_service_id(const SocketAddress& address) const {
    return address.family == AF_IB ? address.service_id : make_service_id(port_space, address.port);
  }
  void set_address_resolved(Device& source_device, const Gid& source_address) {
    stage = Stage::addr_resolved;
    device = &source_device;
    source.gid = source_address;
    if (source.scope_id == 0) source.scope_id = destination.get_scope();
    // A wildcard or loopback destination means the VF's local address.
    if (destination.is_wildcard()) destination.gid = source_address;
  }
};

}  // namespace madtun::rdmacm
