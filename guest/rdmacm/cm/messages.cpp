#include "guest/rdmacm/cm/messages.hpp"

#include <algorithm>
#include <cstdlib>

namespace madtun::rdmacm {
namespace {

template <size_t kSize>
void copy_private_data(Octets<kSize>& field, Bytes data) {
  std::ranges::copy(data.first(std::min(data.size(), kSize)), field.begin());
}

// Returns the exponent that best approximates the sum of two encoded times.
uint8_t add_time_exponents(uint8_t first, uint8_t second) {
  const int carry = std::abs(first - second) <= 1 ? 1 : 0;
  return static_cast<uint8_t>(std::min(std::max(first, second) + carry, 31));
}

// Sets the default RDMA read limits: local responder_resources equals remote initiator_depth, and
// vice versa.
void mirror_read_limits(Connection& connection) {
  connection.local.responder_resources = connection.remote.initiator_depth;
  connection.local.initiator_depth = connection.remote.responder_resources;
}

}  // namespace

Mad make_req(const Connection& connection, Bytes private_data) {
  const QpParameters& local = connection.local;
  const Path& path = connection.path;
  Mad mad = make_cm_message(UMAD_CM_ATTR_REQ, connection.local_id, {});
  auto& req = mad.view<CmReq>();
  req.set_vendor_id(local.ece_vendor_id);
  req.ids.header.attr_mod = local.ece_options;
  req.service_id = connection.service_id;
  req.ca_guid = local.ca_guid;
  req.pkey = path.pkey;
  CmReq::LocalQpn::set(req, local.qpn);
  CmReq::ResponderResources::set(req, local.responder_resources);
  CmReq::InitiatorDepth::set(req, local.initiator_depth);
  CmReq::RemoteCmResponseTimeout::set(req, connection.response_timeout);
  CmReq::TransportServiceType::set(req, CmReq::kReliableConnection);
  CmReq::EndToEndFlowControl::set(req, local.flow_control);
  CmReq::StartingPsn::set(req, local.starting_psn);
  CmReq::LocalCmResponseTimeout::set(req, connection.response_timeout);
  CmReq::RetryCount::set(req, local.retry_count);
  CmReq::PathPacketPayloadMtu::set(req, path.mtu);
  CmReq::RnrRetryCount::set(req, local.rnr_retry_count);
  CmReq::MaxCmRetries::set(req, connection.max_retries);
  CmReq::Srq::set(req, local.srq);
  const bool is_subnet_local = path.hop_limit <= 1;
  req.primary = {.local_lid = is_subnet_local ? path.local_lid : kPermissiveLid,
                 .remote_lid = is_subnet_local ? path.remote_lid : kPermissiveLid,
                 .local_gid = path.local.gid,
                 .remote_gid = path.remote,
                 .traffic_class = path.traffic_class,
                 .hop_limit = path.hop_limit};
  CmPath::FlowLabel::set(req.primary, path.flow_label);
  CmPath::PacketRate::set(req.primary, path.rate);
  CmPath::ServiceLevel::set(req.primary, path.service_level);
  CmPath::SubnetLocal::set(req.primary, is_subnet_local);
  CmPath::LocalAckTimeout::set(req.primary, add_time_exponents(path.ack_timeout, local.ack_delay));
  copy_private_data(req.private_data, private_data);
  return mad;
}

Mad make_rep(const Connection& connection, Bytes private_data) {
  const QpParameters& local = connection.local;
  Mad mad = make_cm_message(UMAD_CM_ATTR_REP, connection.local_id, connection.remote_id);
  auto& rep = mad.view<CmRep>();
  rep.set_vendor_id(local.ece_vendor_id);
  rep.ids.header.attr_mod = local.ece_options;
  rep.responder_resources = local.responder_resources;
  rep.initiator_depth = local.initiator_depth;
  rep.ca_guid = local.ca_guid;
  CmRep::LocalQpn::set(rep, local.qpn);
  CmRep::StartingPsn::set(rep, local.starting_psn);
  CmRep::TargetAckDelay::set(rep, local.ack_delay);
  CmRep::EndToEndFlowControl::set(rep, local.flow_control);
  CmRep::RnrRetryCount::set(rep, local.rnr_retry_count);
  CmRep::Srq::set(rep, local.srq);
  copy_private_data(rep.private_data, private_data);
  return mad;
}

Mad make_mra(const Connection& connection, uint8_t service_timeout) {
  Mad mad = make_cm_message(UMAD_CM_ATTR_MRA, connection.local_id, connection.remote_id);
  mad.view<CmMra>().message = connection.is_passive ? CmMra::kOfReq : CmMra::kOfRep;
  CmMra::ServiceTimeout::set(mad.view<CmMra>(), service_timeout);
  return mad;
}

Mad make_rej(const Connection& connection, uint16_t reason, Bytes private_data) {
  uint8_t message = CmRej::kOfOther;
  if (connection.state == State::req_rcvd) message = CmRej::kOfReq;
  if (connection.state == State::rep_rcvd) message = CmRej::kOfRep;
  Mad mad = make_cm_rej(connection.local_id, connection.remote_id, message, reason,
                        connection.local.ca_guid);
  copy_private_data(mad.view<CmRej>().private_data, private_data);
  return mad;
}

Mad make_sidr_req(const Connection& connection, Bytes private_data) {
  Mad mad = make_cm_message(UMAD_CM_ATTR_SIDR_REQ, connection.local_id, {});
  auto& req = mad.view<CmSidrReq>();
  req.pkey = connection.path.pkey;
  req.service_id = connection.service_id;
  copy_private_data(req.private_data, private_data);
  return mad;
}

Mad make_sidr_rep(const Connection& connection, uint8_t status, Bytes private_data) {
  Mad mad = make_cm_sidr_rep(connection.remote_id, connection.service_id, status);
  auto& rep = mad.view<CmSidrRep>();
  rep.qkey = connection.local.qkey;
  CmSidrRep::Qpn::set(rep, connection.local.qpn);
  copy_private_data(rep.private_data, private_data);
  return mad;
}

void read_request(const Mad& request, Connection& connection) {
  const auto& req = request.view<CmReq>();
  connection.is_passive = true;
  connection.is_sidr = is_sidr(req.ids.header);
  connection.remote_id = req.ids.local_comm_id;
  if (connection.is_sidr) {
    connection.service_id = request.view<CmSidrReq>().service_id;
    return;
  }
  connection.service_id = req.service_id;
  connection.remote = {.ca_guid = req.ca_guid,
                       .qpn = CmReq::LocalQpn::get(req),
                       .starting_psn = CmReq::StartingPsn::get(req),
                       .responder_resources = CmReq::ResponderResources::get(req),
                       .initiator_depth = CmReq::InitiatorDepth::get(req),
                       .retry_count = CmReq::RetryCount::get(req),
                       .rnr_retry_count = CmReq::RnrRetryCount::get(req),
                       .flow_control = CmReq::EndToEndFlowControl::get(req) != 0,
                       .srq = CmReq::Srq::get(req) != 0,
                       .ece_vendor_id = req.get_vendor_id(),
                       .ece_options = req.ids.header.attr_mod};
  mirror_read_limits(connection);
  connection.response_timeout = CmReq::LocalCmResponseTimeout::get(req);
  connection.max_retries = CmReq::MaxCmRetries::get(req);
  connection.path.flow_label = CmPath::FlowLabel::get(req.primary);
  connection.path.traffic_class = req.primary.traffic_class;
  // With a permissive LID, the REQ may have crossed a router, so the SL is that of the packet.
  const bool is_infiniband = static_cast<bool>(connection.path.remote_lid);
  if (!is_infiniband || CmPath::SubnetLocal::get(req.primary) != 0 ||
      req.primary.local_lid != kPermissiveLid) {
    connection.path.service_level = CmPath::ServiceLevel::get(req.primary);
  }
  if (is_infiniband) {
    connection.path.remote = req.primary.local_gid;
    connection.path.pkey = req.pkey;
    if (is_unicast(req.primary.remote_lid)) connection.path.local_lid = req.primary.remote_lid;
  }
  connection.path.rate = CmPath::PacketRate::get(req.primary);
  connection.path.mtu = CmReq::PathPacketPayloadMtu::get(req);
  connection.path.ack_timeout = CmPath::LocalAckTimeout::get(req.primary);
}

void read_rep(const CmRep& rep, Connection& connection) {
  connection.remote_id = rep.ids.local_comm_id;
  connection.remote = {.ca_guid = rep.ca_guid,
                       .qpn = CmRep::LocalQpn::get(rep),
                       .starting_psn = CmRep::StartingPsn::get(rep),
                       .responder_resources = rep.responder_resources,
                       .initiator_depth = rep.initiator_depth,
                       .rnr_retry_count = CmRep::RnrRetryCount::get(rep),
                       .ack_delay = CmRep::TargetAckDelay::get(rep),
                       .flow_control = CmRep::EndToEndFlowControl::get(rep) != 0,
                       .srq = CmRep::Srq::get(rep) != 0,
                       .ece_vendor_id = rep.get_vendor_id(),
                       .ece_options = rep.ids.header.attr_mod};
  mirror_read_limits(connection);
  connection.path.ack_timeout =
      add_time_exponents(connection.path.ack_timeout, connection.remote.ack_delay);
}

void read_sidr_rep(const CmSidrRep& rep, Connection& connection) {
  connection.remote = {.qpn = CmSidrRep::Qpn::get(rep), .qkey = rep.qkey};
}

}  // namespace madtun::rdmacm
