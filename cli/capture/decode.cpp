#include "cli/capture/decode.hpp"

#include "mad/cm.hpp"
#include "mad/sa_records.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

std::string format_comm_id(CommId value) { return format_hex(value.value(), 8); }

Fields decode_record(const NodeRecord& record) {
  return {{"lid", record.lid},
          {"node_type", record.node.node_type},
          {"port_guid", record.node.port_guid},
          {"description", to_printable_ascii(record.description)}};
}

Fields decode_record(const PortInfoRecord& record) {
  return {{"lid", record.lid},
          {"port", record.port_number},
          {"state", record.port.get_state()},
          {"sm_lid", record.port.sm_lid},
          {"guid_cap", record.port.guid_cap}};
}

Fields decode_record(const SmInfoRecord& record) {
  return {{"lid", record.lid}, {"guid", record.sm.guid}};
}

Fields decode_record(const LinkRecord& record) {
  return {{"from_lid", record.from_lid},
          {"from_port", record.from_port},
          {"to_lid", record.to_lid},
          {"to_port", record.to_port}};
}

Fields decode_record(const ServiceRecord& record) {
  return {{"service_id", format_hex(record.id, 16)},
          {"gid", record.gid},
          {"pkey", record.pkey},
          {"lease", record.service_lease},
          {"name", to_printable_ascii(record.name)}};
}

Fields decode_record(const GuidInfoRecord& record) {
  std::string guids;
  for (const Guid guid : record.guids)
    guids += (guids.empty() ? "" : ",") + (guid ? to_string(guid) : "-");
  return {{"lid", record.lid}, {"block", record.block}, {"guids", guids}};
}

constexpr unsigned kValueMask = 0x3f;

Fields decode_record(const PathRecord& record) {
  return {{"dgid", record.dgid},
          {"sgid", record.sgid},
          {"dlid", record.dlid},
          {"slid", record.slid},
          {"pkey", record.pkey},
          {"sl", record.get_sl()},
          {"mtu", record.mtu & kValueMask},
          {"rate", record.rate & kValueMask}};
}

Fields decode_record(const McMemberRecord& record) {
  return {{"mgid", record.mgid},
          {"port_gid", record.portgid},
          {"mlid", format_hex(record.mlid.value(), 4)},
          {"pkey", record.pkey},
          {"join_state", format_hex(record.get_join_state(), 1)},
          {"mtu", record.mtu & kValueMask},
          {"rate", record.rate & kValueMask}};
}

Fields decode_record(const InformInfo& record) {
  return {{"subscribe", record.subscribe},
          {"generic", record.is_generic},
          {"trap", record.trap},
          {"gid", record.gid}};
}

Fields decode_record(const Notice& record) {
  Fields fields{{"trap", record.trap}, {"issuer_lid", record.issuer_lid}};
  if (record.is_generic() && record.trap >= UMAD_SM_GID_IN_SERVICE_TRAP &&
      record.trap <= UMAD_SM_MGID_DESTROYED_TRAP) {
    fields.emplace_back("gid", record.subject);
  }
  return fields;
}

template <class... Record>
Fields decode_matching_record(const Mad& mad) {
  Fields fields;
  const auto decode_if_matching = [&](uint16_t attribute, const auto& record) {
    if (mad.header().attr_id == attribute) fields = decode_record(record);
  };
  (decode_if_matching(Record::kAttribute, mad.view<SaMad<Record>>().record), ...);
  return fields;
}

Fields decode_sa(const Mad& mad) {
  if (mad.size() <= sizeof(SaHeader)) return {{"records", "0"}};
  Fields fields =
      decode_matching_record<NodeRecord, PortInfoRecord, SmInfoRecord, LinkRecord, ServiceRecord,
                             GuidInfoRecord, PathRecord, McMemberRecord, InformInfo, Notice>(mad);
  if (!mad.header().is_response())
    fields.emplace_back("components", format_hex(mad.view<SaHeader>().comp_mask, 1));
  return fields;
}

Fields decode_cm_body(const Mad& mad) {
  switch (mad.header().attr_id) {
    case UMAD_CM_ATTR_REQ: {
      const auto& req = mad.view<CmReq>();
      return {
          {"service_id", format_hex(req.service_id, 16)}, {"ca_guid", req.ca_guid},
          {"qp", format_hex(req.get_qpn(), 6)},           {"pkey", req.pkey},
          {"local_lid", req.primary.local_lid},           {"remote_lid", req.primary.remote_lid},
          {"local_gid", req.primary.local_gid},           {"remote_gid", req.primary.remote_gid}};
    }
    case UMAD_CM_ATTR_REP:
      return {{"ca_guid", mad.view<CmRep>().ca_guid},
              {"qp", format_hex(mad.view<CmRep>().get_qpn(), 6)}};
    case UMAD_CM_ATTR_REJ:
      return {{"reject_reason", mad.view<CmRej>().reason}};
    case UMAD_CM_ATTR_MRA:
      return {
          {"timeout_ms",
           std::to_string(decode_cm_time(CmMra::ServiceTimeout::get(mad.view<CmMra>())) / 1ms)}};
    case UMAD_CM_ATTR_DREQ:
      return {{"remote_qp", format_hex(CmDreq::RemoteQpn::get(mad.view<CmDreq>()), 6)}};
    case UMAD_CM_ATTR_LAP:
      return {{"local_gid", mad.view<CmLap>().alternate.local_gid},
              {"remote_gid", mad.view<CmLap>().alternate.remote_gid}};
    default:
      return {};
  }
}

Fields decode_cm(const Mad& mad) {
  if (mad.header().attr_id == UMAD_CM_ATTR_SIDR_REQ) {
    const auto& req = mad.view<CmSidrReq>();
    return {{"request_id", format_comm_id(req.request_id)},
            {"service_id", format_hex(req.service_id, 16)},
            {"pkey", req.pkey}};
  }
  if (mad.header().attr_id == UMAD_CM_ATTR_SIDR_REP) {
    const auto& rep = mad.view<CmSidrRep>();
    return {{"request_id", format_comm_id(rep.request_id)},
            {"service_id", format_hex(rep.service_id, 16)},
            {"status", rep.status}};
  }
  Fields fields = decode_cm_body(mad);
  fields.insert(fields.begin(), {{"local_id", format_comm_id(mad.view<CmIds>().local_comm_id)},
                                 {"remote_id", format_comm_id(mad.view<CmIds>().remote_comm_id)}});
  return fields;
}

}  // namespace

std::string to_printable_ascii(Bytes bytes) {
  std::string text;
  for (const uint8_t byte : bytes) {
    if (byte == 0) break;
    text += byte >= ' ' && byte <= '~' ? static_cast<char>(byte) : '?';
  }
  return text;
}

Fields decode_payload(const Mad& mad) {
  if (is_smp_class(mad.header().mgmt_class)) return decode_smp(mad);
  if (mad.header().mgmt_class == UMAD_CLASS_PERF_MGMT) return decode_pma(mad);
  if (is_sa(mad.header())) return decode_sa(mad);
  return mad.header().mgmt_class == UMAD_CLASS_CM ? decode_cm(mad) : Fields();
}

}  // namespace madtun
