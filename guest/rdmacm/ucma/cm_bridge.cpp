#include "guest/rdmacm/ucma/cm_bridge.hpp"

#include <algorithm>
#include <cerrno>

#include "guest/rdmacm/ucma/attributes.hpp"

namespace madtun::rdmacm {
namespace {

constexpr uint8_t kMaxRetryCount = 7;

Bytes get_private_data(const rdma_ucm_conn_param& parameters) {
  return {parameters.private_data, parameters.private_data_len};
}

// CM messages have no length field for private data, so the whole field is copied.
void fill_private_data(Bytes data, auto& parameters) {
  std::ranges::copy(data, parameters.private_data);
  parameters.private_data_len = static_cast<uint8_t>(data.size());
}

void fill_peer_parameters(const Connection& connection, Bytes private_data,
                          rdma_ucm_event_resp& event) {
  const QpParameters& remote = connection.remote;
  rdma_ucm_conn_param& parameters = event.param.conn;
  fill_private_data(private_data, parameters);
  parameters.qp_num = remote.qpn;
  // These two are swapped, so that the program can pass them to rdma_accept() unchanged.
  parameters.responder_resources = remote.initiator_depth;
  parameters.initiator_depth = remote.responder_resources;
  parameters.retry_count = remote.retry_count;
  parameters.rnr_retry_count = remote.rnr_retry_count;
  parameters.flow_control = remote.flow_control;
  parameters.srq = remote.srq;
  event.ece = {remote.ece_vendor_id, remote.ece_options};
}

// The private data of a request starts with the IP addresses, except for AF_IB.
size_t get_header_size(const CmId& id) {
  return id.source.family == AF_IB ? 0 : sizeof(RdmaCmHeader);
}

// `header` may be null only if `listen_address` is AF_IB.
void set_passive_addresses(CmId& id, const SocketAddress& listen_address,
                           const RdmaCmHeader* header) {
  if (listen_address.family != AF_IB) {
    id.source = SocketAddress::from_gid(header->get_destination(), listen_address.port);
    id.destination = SocketAddress::from_gid(header->get_source(), header->src_port);
    return;
  }
  id.source = listen_address;
  id.destination = {.family = AF_IB};
  if (id.is_datagram) return;  // A SIDR_REQ contains no path.
  id.source.gid = id.path.local.gid;
  id.destination.gid = id.path.remote;
  id.source.pkey = id.destination.pkey = id.path.pkey;
  id.source.flow_info = id.destination.flow_info = id.path.flow_label;
}

// Sets the Q_Key of a SIDR_REP. Only an AF_IB id may specify one, which must equal that of its QP.
bool select_qkey(const Port& port, CmId& id, const rdma_ucm_conn_param& parameters) {
  const bool is_specified = id.source.family == AF_IB && parameters.qkey != 0;
  if (is_specified && id.qkey != 0 && id.qkey != parameters.qkey) return false;
  id.qkey = is_specified ? parameters.qkey : get_default_qkey(port, id);
  return id.qkey != 0;
}

}  // namespace

QpParameters CmBridge::make_qp_parameters(const CmId& id, const rdma_ucm_conn_param& parameters,
                                          const rdma_ucm_ece& ece) {
  return {.ca_guid = vf_.get_port().node_guid,
          .qpn = parameters.qp_num,
          .qkey = id.qkey,
          .responder_resources = parameters.responder_resources,
          .initiator_depth = parameters.initiator_depth,
          .retry_count = std::min(parameters.retry_count, kMaxRetryCount),
          .rnr_retry_count = std::min(parameters.rnr_retry_count, kMaxRetryCount),
          .ack_delay = vf_.get_adapter_attributes().ack_delay,
          .flow_control = parameters.flow_control != 0,
          .srq = parameters.srq != 0,
          .ece_vendor_id = ece.vendor_id,
          .ece_options = ece.attr_mod};
}

int CmBridge::connect(CmId& id, const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece) {
  if (id.stage != CmId::Stage::route_resolved || parameters.valid == 0) return EINVAL;
  const size_t header_size = get_header_size(id);
  const size_t size = header_size + parameters.private_data_len;
  if (size > (id.is_datagram ? sizeof CmSidrReq::private_data : sizeof CmReq::private_data)) {
    return EINVAL;
  }
  if (!find_virtual_gid_index(vf_.get_port(), id.path.local)) return EADDRNOTAVAIL;
  if (!find_virtual_pkey_index(vf_.get_port(), id.path.pkey)) return ENOENT;

  decltype(CmSidrReq::private_data) data{};
  const auto header = RdmaCmHeader::make(id.source.gid, id.source.port, id.destination.gid);
  std::ranges::copy(get_private_data(parameters),
                    std::ranges::copy(to_bytes(header).first(header_size), data.begin()).out);
  data[0] = header.version;  // For AF_IB, the kernel overwrites the program's first byte.
  const Bytes private_data = Bytes(data).first(size);
  const uint64_t service_id = id.get_service_id(id.destination);
  // A SIDR_REQ without IP addresses identifies its destination VF only by a GRH.
  Path sidr_path = id.path;
  if (header_size == 0 && sidr_path.hop_limit == 0) sidr_path.hop_limit = 1;
  id.connection = id.is_datagram
                      ? &cm_.resolve_service(id.handle, sidr_path, service_id, private_data)
                      : &cm_.connect(id.handle, id.path, service_id,
                                     make_qp_parameters(id, parameters, ece), private_data);
  id.stage = CmId::Stage::connect;
  return 0;
}

int CmBridge::accept(CmId& id, uint64_t uid, const rdma_ucm_conn_param& parameters,
                     const rdma_ucm_ece& ece) {
  if (id.connection == nullptr) return EINVAL;
  // The active side sends ACCEPT without parameters when its QP is ready.
  if (parameters.valid == 0) return cm_.confirm(*id.connection) ? 0 : EINVAL;
  const Bytes data = get_private_data(parameters);
  if (data.size() >
          (id.is_datagram ? sizeof CmSidrRep::private_data : sizeof CmRep::private_data) ||
      (id.is_datagram && !select_qkey(vf_.get_port(), id, parameters))) {
    // As in the kernel, a failed accept sends a REJ, so that the peer does not time out.
    cm_.reject(*id.connection, CmRej::kByConsumer, {});
    return EINVAL;
  }
  if (!cm_.accept(*id.connection, make_qp_parameters(id, parameters, ece), data)) return EINVAL;
  id.uid = uid;
  return 0;
}

int CmBridge::reject(CmId& id, uint16_t reason, Bytes private_data) {
  const size_t max_size =
      id.is_datagram ? sizeof CmSidrRep::private_data : sizeof CmRej::private_data;
  if (id.connection == nullptr || private_data.size() > max_size) return EINVAL;
  return cm_.reject(*id.connection, reason, private_data) ? 0 : EINVAL;
}

int CmBridge::notify_established(CmId& id) {
  if (id.connection == nullptr) return EINVAL;
  if (id.connection->state == State::established) return EISCONN;
  return cm_.establish(*id.connection) ? 0 : EINVAL;
}

int CmBridge::disconnect(CmId& id) {
  if (id.connection == nullptr) return EINVAL;
  cm_.disconnect(*id.connection);  // Not an error if it is already disconnected.
  return 0;
}

void CmBridge::send_pending_dreps() {
  for (CmId& id : ids_.get_all()) {
    if (id.device != &device_ || id.connection == nullptr) continue;
    if (id.connection->state == State::dreq_rcvd) disconnect(id);
  }
}

// If the VF no longer has the path's GID or P_Key, the message is dropped and retransmitted later.
void CmBridge::send(const Path& path, const Mad& mad) {
  const Port& port = vf_.get_port();
  const auto gid_index = find_virtual_gid_index(port, path.local);
  const auto pkey_index = find_virtual_pkey_index(port, path.pkey);
  if (!gid_index || !pkey_index) return;
  const Peer peer{.lid = path.remote_lid,
                  .qp = kGsiQp,
                  .sl = path.service_level,
                  .path_bits = get_path_bits(port, path),
                  .has_grh = path.needs_grh(),
                  .hop_limit = path.hop_limit,
                  .traffic_class = path.traffic_class,
                  .flow_label = path.flow_label,
                  .gid = path.remote};
  vf_.send({.address = {peer, *pkey_index, *gid_index}, .mad = mad});
}

Cm::Admission CmBridge::on_request(Connection& connection, const Mad& request) {
  const Path& path = connection.path;
  // The port update with a new address may arrive after the first request for that address.
  if (!path.local.gid) return Cm::Admission::busy;
  const Bytes private_data = connection.is_sidr ? Bytes(request.view<CmSidrReq>().private_data)
                                                : Bytes(request.view<CmReq>().private_data);
  const RdmaCmHeader* const header = find_rdma_cm_header(request);
  const auto handle = ports_.find_listener(
      {header != nullptr
           ? ServiceClaim::for_address(connection.service_id, header->get_destination())
           : ServiceClaim{connection.service_id, {}, kAllFamilies},
       &vf_});
  const uint8_t header_version = private_data.front();
  if (!handle || header_version != 0) return Cm::Admission::no_listener;
  CmId& listener = ids_.at(*handle);
  if (listener.is_datagram != connection.is_sidr) return Cm::Admission::no_listener;
  if (listener.source.family != AF_IB) {
    const Port& port = vf_.get_port();
    const bool is_ip_partition =
        port.is_roce() || path.pkey.partition() == port.ip_interface.pkey.partition();
    if (header == nullptr || !is_ip_partition) return Cm::Admission::no_listener;
    if (!find_ip_address(port, header->get_destination())) return Cm::Admission::busy;
  }
  if (listener.queued_request_count >= listener.backlog) return Cm::Admission::busy;

  CmId& id = ids_.add({.port_space = listener.port_space,
                       .is_datagram = listener.is_datagram,
                       .stage = CmId::Stage::connect,
                       .device = &device_,
                       .path = path,
                       .connection = &connection});
  set_passive_addresses(id, listener.source, header);
  connection.owner = id.handle;

  rdma_ucm_event_resp event = make_event(listener, EventType::connect_request);
  event.id = id.handle;
  if (id.is_datagram) {
    fill_private_data(private_data.subspan(get_header_size(id)), event.param.ud);
  } else {
    fill_peer_parameters(connection, private_data.subspan(get_header_size(id)), event);
  }
  ids_.post_connect_request(listener, event);
  return Cm::Admission::accepted;
}

rdma_ucm_event_resp CmBridge::make_sidr_rep_event(CmId& id, const CmSidrRep& rep) {
  const bool is_resolved = rep.status == CmSidrRep::kSuccess;
  rdma_ucm_event_resp event =
      make_event(id, is_resolved ? EventType::established : EventType::unreachable, rep.status);
  fill_private_data(rep.private_data, event.param.ud);
  if (!is_resolved) return event;
  // The QP already has its Q_Key, if the program has created one.
  if (rep.qkey == 0 || (id.qkey != 0 && id.qkey != rep.qkey))
    return make_event(id, EventType::addr_error, -EINVAL);
  id.qkey = rep.qkey;
  event.param.ud.qp_num = id.connection->remote.qpn;
  event.param.ud.qkey = id.connection->remote.qkey;
  const int error = init_ah_attr(vf_.get_port(), id.path, event.param.ud.ah_attr);
  return error == 0 ? event : make_event(id, EventType::addr_error, -error);
}

void CmBridge::on_event(const Connection& connection, CmEvent event, const Mad* cause) {
  CmId& id = ids_.at(*connection.owner);
  switch (event) {
    case CmEvent::none:
      return;
    case CmEvent::rep_received: {
      rdma_ucm_event_resp response = make_event(id, EventType::connect_response);
      fill_peer_parameters(connection, cause->view<CmRep>().private_data, response);
      return ids_.post_event(id, response);
    }
    case CmEvent::sidr_rep_received:
      return ids_.post_event(id, make_sidr_rep_event(id, cause->view<CmSidrRep>()));
    case CmEvent::established:
      return ids_.post_event(id, EventType::established);
    case CmEvent::rejected: {
      rdma_ucm_event_resp response =
          make_event(id, EventType::rejected, cause->view<CmRej>().reason);
      fill_private_data(cause->view<CmRej>().private_data, response.param.conn);
      return ids_.post_event(id, response);
    }
    case CmEvent::unreachable:
      return ids_.post_event(id, EventType::unreachable, -ETIMEDOUT);
    case CmEvent::disconnected:
    case CmEvent::dreq_timed_out: {
      const int status = event == CmEvent::dreq_timed_out ? -ETIMEDOUT : 0;
      id.stage = CmId::Stage::disconnected;
      return ids_.post_event(id, EventType::disconnected, status);
    }
    case CmEvent::timewait_exit:
      // The kernel reports no event for a time-wait that followed a REJ or a timeout.
      if (id.stage == CmId::Stage::disconnected) ids_.post_event(id, EventType::timewait_exit);
      return;
  }
}

}  // namespace madtun::rdmacm
