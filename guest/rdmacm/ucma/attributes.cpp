#include "guest/rdmacm/ucma/attributes.hpp"

#include <infiniband/verbs.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "guest/rdmacm/ucma/device.hpp"

namespace madtun::rdmacm {
namespace {

// ACCESS_FLUSH_GLOBAL and ACCESS_FLUSH_PERSISTENT, which rdma-core 44 does not define.
constexpr uint32_t kFlushAccessFlags = 3 << 8;
constexpr uint8_t kMaxTimeExponent = 31;

uint8_t get_packet_lifetime(const Path& path) {
  return path.ack_timeout > 0 ? path.ack_timeout - 1 : 0;
}

void fill_path_record(const Path& path, ib_user_path_rec& record) {
  record.dlid = htons(path.remote_lid.value());
  record.slid = htons(path.local_lid.value());
  record.flow_label = htonl(path.flow_label);
  record.traffic_class = path.traffic_class;
  record.hop_limit = path.hop_limit;
  record.reversible = record.numb_path = 1;
  record.sl = path.service_level;
  record.rate = path.rate;
  record.mtu_selector = record.rate_selector = record.packet_life_time_selector =
      UMAD_SA_SELECTOR_EXACTLY;
  record.mtu = path.mtu;
  record.packet_life_time = get_packet_lifetime(path);
}

// A SIDR_REQ contains no path.
bool has_path(const CmId& id) {
  const bool is_sidr_server =
      id.is_datagram && id.connection != nullptr && id.connection->is_passive;
  return id.stage >= CmId::Stage::route_resolved && !is_sidr_server;
}

// `response` is of QUERY or of QUERY_ROUTE.
int fill_device(const CmId& id, auto& response) {
  if (!id.has_device()) return 0;
  const std::optional<PhysicalPort>& physical = id.device->get_port().physical;
  if (!physical) return ENODEV;
  response.node_guid = std::bit_cast<uint64_t>(physical->node_guid);  // Remains big-endian.
  response.port_num = physical->number;
  response.ibdev_index = id.device->get_vf().get_adapter_attributes().device_index;
  return 0;
}

// An IPoIB interface names its partition by the full member's P_Key.
Pkey get_reported_pkey(const CmId& id) {
  if (!id.has_device()) return {};
  return id.source.family == AF_IB ? id.path.pkey : Pkey::full(id.path.pkey.partition());
}

int fill_addresses(const CmId& id, const SocketAddress& source, const SocketAddress& destination,
                   rdma_ucm_query_addr_resp& response) {
  response.src_size = source.write_storage(&response.src_addr);
  response.dst_size = destination.write_storage(&response.dst_addr);
  response.pkey = htons(get_reported_pkey(id).value());
  return fill_device(id, response);
}

int fill_init_attributes(CmId& id, ib_uverbs_qp_attr& attributes) {
  const Port& port = id.device->get_port();
  const auto pkey_index = find_physical_pkey_index(port, id.path.pkey);
  if (!pkey_index) return ENOENT;
  attributes.pkey_index = pkey_index->value();
  attributes.qp_attr_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  attributes.qp_attr_mask |= id.is_datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
  if (id.is_datagram) {
    attributes.qkey = id.qkey = get_default_qkey(port, id);
    return id.qkey != 0 ? 0 : EADDRNOTAVAIL;
  }
  if (id.connection == nullptr) return 0;
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  if (id.connection->local.responder_resources > 0) {
    attributes.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    if (id.device->get_vf().get_adapter_attributes().supports_flush)
      attributes.qp_access_flags |= kFlushAccessFlags;
  }
  return 0;
}

int fill_rtr_attributes(const Port& port, const Connection& connection,
                        ib_uverbs_qp_attr& attributes) {
  attributes.qp_attr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                            IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  attributes.path_mtu = connection.path.mtu;
  attributes.dest_qp_num = connection.remote.qpn;
  attributes.rq_psn = connection.local.starting_psn;
  attributes.max_dest_rd_atomic = connection.local.responder_resources;
  return init_ah_attr(port, connection.path, attributes.ah_attr);
}

void fill_rts_attributes(const CmId& id, const Connection& connection,
                         ib_uverbs_qp_attr& attributes) {
  attributes.qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                            IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT;
  attributes.sq_psn = connection.remote.starting_psn;
  attributes.retry_cnt = (connection.is_passive ? connection.remote : connection.local).retry_count;
  attributes.rnr_retry = connection.remote.rnr_retry_count;
  attributes.max_rd_atomic = connection.local.initiator_depth;
  attributes.timeout = id.ack_timeout.value_or(connection.path.ack_timeout);
}

}  // namespace

int query_route(const CmId& id, rdma_ucm_query_route_resp& route) {
  route.src_addr = id.source.to_sockaddr();
  route.dst_addr = id.destination.to_sockaddr();
  if (!id.has_device()) return 0;
  ib_user_path_rec& record = route.ib_route[0];
  std::ranges::copy(to_bytes(id.path.local.gid), record.sgid);
  std::ranges::copy(to_bytes(id.path.remote), record.dgid);
  record.pkey = htons(id.path.pkey.value());
  if (has_path(id)) {
    route.num_paths = 1;
    fill_path_record(id.path, record);
  }
  return fill_device(id, route);
}

int query_addresses(const CmId& id, rdma_ucm_query_addr_resp& response) {
  return fill_addresses(id, id.source, id.destination, response);
}

int query_gids(const CmId& id, rdma_ucm_query_addr_resp& response) {
  const auto to_ib_address = [&](const SocketAddress& address, const Gid& gid) {
    if (address.family == AF_IB) return address;
    return SocketAddress{.family = AF_IB,
                         .gid = gid,
                         .pkey = get_reported_pkey(id),
                         .service_id = id.get_service_id(address)};
  };
  // On RoCE the GID is the address, even before it is resolved.
  const bool is_roce = id.has_device() && id.device->get_port().is_roce();
  return fill_addresses(
      id, to_ib_address(id.source, id.path.local.gid),
      to_ib_address(id.destination, is_roce ? id.destination.gid : id.path.remote), response);
}

int query_path(const CmId& id, QueryPathResponse& response) {
  if (!has_path(id)) return 0;
  const auto select_exactly = [](uint8_t value) {
    return umad_sa_set_rate_mtu_or_life(UMAD_SA_SELECTOR_EXACTLY, value);
  };
  const Path& path = id.path;
  const PathRecord record{.service_id = id.connection != nullptr
                                            ? id.connection->service_id
                                            : id.get_service_id(id.destination),
                          .dgid = path.remote,
                          .sgid = path.local.gid,
                          .dlid = path.remote_lid,
                          .slid = path.local_lid,
                          .flowlabel_hoplimit = path.flow_label << 8 | path.hop_limit,
                          .tclass = path.traffic_class,
                          .reversible_numpath = kOneReversiblePath,
                          .pkey = path.pkey,
                          .qosclass_sl = path.service_level,
                          .mtu = select_exactly(path.mtu),
                          .rate = select_exactly(path.rate),
                          .packetlifetime = select_exactly(get_packet_lifetime(path))};
  response.num_paths = 1;
  response.path_data.flags = kPrimaryPathFlags;
  static_assert(sizeof record == sizeof response.path_data.path_rec);
  std::memcpy(response.path_data.path_rec, &record, sizeof record);
  return 0;
}

void apply_path_record(VfHost& vf, const PathRecord& record, Path& path) {
  path.local.gid = record.sgid;
  path.remote = record.dgid;
  path.flow_label = record.flowlabel_hoplimit >> 8 & 0xfffff;
  path.traffic_class = record.tclass;
  path.hop_limit = static_cast<uint8_t>(record.flowlabel_hoplimit);
  path.service_level = static_cast<uint8_t>(record.get_sl());
  path.mtu = umad_sa_get_rate_mtu_or_life(record.mtu);
  path.rate = umad_sa_get_rate_mtu_or_life(record.rate);
  path.ack_timeout =
      std::min<uint8_t>(umad_sa_get_rate_mtu_or_life(record.packetlifetime) + 1, kMaxTimeExponent);
  if (vf.get_port().is_roce()) return;
  path.pkey = record.pkey;
  path.local_lid = record.slid;
  path.remote_lid = record.dlid;
  // A hop limit of 1 adds a GRH, and keeps the path within the subnet.
  if (path.hop_limit == 0 && vf.get_adapter_attributes().is_grh_required) path.hop_limit = 1;
}

uint32_t get_default_qkey(const Port& port, const CmId& id) {
  return id.port_space == PortSpace::ipoib ? +port.ip_interface.broadcast_group.qkey : kUdpQkey;
}

int init_qp_attr(CmId& id, uint32_t qp_state, ib_uverbs_qp_attr& attributes) {
  if (qp_state > IBV_QPS_ERR || !id.has_device()) return EINVAL;
  const Port& port = id.device->get_port();
  if (!port.physical) return ENODEV;
  attributes.qp_state = qp_state;
  attributes.port_num = port.physical->number;
  if (id.is_datagram || id.connection == nullptr) return fill_init_attributes(id, attributes);
  const Connection& connection = *id.connection;
  const bool is_peer_known = has_remote_qp(connection.state);
  if (qp_state == IBV_QPS_INIT && (is_peer_known || connection.state == State::req_sent)) {
    return fill_init_attributes(id, attributes);
  }
  if (!is_peer_known) return EINVAL;
  if (qp_state == IBV_QPS_RTR) return fill_rtr_attributes(port, connection, attributes);
  if (qp_state != IBV_QPS_RTS) return EINVAL;
  fill_rts_attributes(id, connection, attributes);
  return 0;
}

int init_ah_attr(const Port& port, const Path& path, ib_uverbs_ah_attr& attributes) {
  const auto index = find_physical_gid_index(port, path.local);
  if (!index) return EADDRNOTAVAIL;
  attributes.dlid = path.remote_lid.value();
  attributes.src_path_bits = get_path_bits(port, path);
  attributes.sl = path.service_level;
  attributes.static_rate = path.rate;
  attributes.port_num = port.physical->number;
  if (!path.needs_grh()) return 0;
  attributes.is_global = 1;
  std::ranges::copy(to_bytes(path.remote), attributes.grh.dgid);
  attributes.grh.sgid_index = index->value();
  attributes.grh.flow_label = path.flow_label;
  attributes.grh.hop_limit = path.hop_limit;
  attributes.grh.traffic_class = path.traffic_class;
  return 0;
}

uint8_t get_path_bits(const Port& port, const Path& path) {
  return static_cast<uint8_t>(path.local_lid.value() & ((1U << (port.lmc & 7)) - 1));
}

}  // namespace madtun::rdmacm
