#include <algorithm>

#include "control/trace_record.hpp"
#include "mad/rdma_cm.hpp"
#include "mad/sa_records.hpp"

namespace madtun {
namespace {

using Subject = TraceFilter::Subject;

bool matches_class(const MadHeader& header, uint8_t mgmt_class) {
  return mgmt_class == 0 || mgmt_class == header.mgmt_class ||
         (is_smp_class(mgmt_class) && is_smp_class(header.mgmt_class));
}

bool matches_attribute(const MadHeader& header, const std::vector<AttributeId>& attributes) {
  return attributes.empty() || std::ranges::any_of(attributes, [&](const AttributeId& attribute) {
           return attribute.id == header.attr_id && matches_class(header, attribute.class_);
         });
}

// The kernel and the guest library overwrite the upper half of a TID.
bool matches_tid(const Subject& subject, Tid tid) {
  const auto is_equal = [&](std::optional<Tid> other) {
    return other && get_low_half(*other) == get_low_half(tid);
  };
  return is_equal(subject.guest_tid) || is_equal(subject.wire_tid);
}

bool is_cm_mad(const Subject& subject) {
  return subject.kind == Subject::Kind::mad && subject.mad.header().mgmt_class == UMAD_CLASS_CM;
}

// Either end matches, since the two are swapped in an inbound message.
bool matches_cm_address(const Mad& mad, const PeerAddress& peer) {
  const auto matches_path = [&](const CmPath& path) {
    return peer.matches_port({}, path.local_gid) || peer.matches_port({}, path.remote_gid);
  };
  const uint16_t attribute = mad.header().attr_id;
  if (attribute == UMAD_CM_ATTR_LAP) return matches_path(mad.view<CmLap>().alternate);
  if (!is_connection_request(mad.header())) return false;
  const RdmaCmHeader* const header = find_rdma_cm_header(mad);
  if (header != nullptr &&
      (peer.gid == header->get_source() || peer.gid == header->get_destination())) {
    return true;
  }
  return attribute == UMAD_CM_ATTR_REQ &&
         (matches_path(mad.view<CmReq>().primary) || matches_path(mad.view<CmReq>().alternate));
}

bool matches_peer(const Subject& subject, const PeerAddress& peer) {
  if (peer.matches_port(subject.peer_lid, subject.peer_gid)) return true;
  if (is_cm_mad(subject)) return matches_cm_address(subject.mad, peer);
  const MadHeader& header = subject.mad.header();
  const PathRecord& path = subject.mad.view<SaMad<PathRecord>>().record;
  return subject.kind == Subject::Kind::mad && is_sa(header) &&
         header.attr_id == PathRecord::kAttribute && peer.matches_port(path.dlid, path.dgid);
}

bool matches_comm_id(const Subject& subject, CommId id) {
  if (subject.guest_id == id || subject.wire_id == id) return true;
  if (!is_cm_mad(subject)) return false;
  const auto& [header, local_id, remote_id] = subject.mad.view<CmIds>();
  return local_id == id || (remote_id == id && !is_connection_request(header) && !is_sidr(header));
}

}  // namespace

bool TraceMatcher::match_connection(const Subject& subject) {
  if (!filter_.peer && !filter_.connection) return true;
  if (wire_ids_.contains(subject.wire_id)) return true;
  if ((filter_.peer && !matches_peer(subject, *filter_.peer)) ||
      (filter_.connection && !matches_comm_id(subject, filter_.connection))) {
    return false;
  }
  if (wire_ids_.size() == kMaxConnections) wire_ids_.clear();
  if (subject.wire_id) wire_ids_.insert(subject.wire_id);
  return true;
}

bool TraceMatcher::match_record(const Subject& subject) {
  const TraceFilter& filter = filter_;
  if (subject.time_us < filter.since_us) return false;
  if (filter.with_context) return true;
  const bool is_of_vf = filter.vf.empty() || filter.vf == subject.vf;
  const bool selects_mads =
      filter.drops || filter.class_ != 0 || !filter.attributes.empty() || filter.tid;
  if (subject.kind == Subject::Kind::state_change) {
    return (is_of_vf || subject.vf.empty()) && !selects_mads && !filter.peer &&
           !filter.connection && !filter.connection_ends;
  }
  // The service's own DREQ or REJ is a part of the connection that is requested.
  const bool is_visible = !subject.is_internal || filter.own || filter.connection;
  if (!match_connection(subject) || !is_of_vf || !is_visible) return false;
  if (filter.pid != 0 && filter.pid != subject.pid) return false;
  if (subject.kind == Subject::Kind::connection_end) return !selects_mads;
  const MadHeader& header = subject.mad.header();
  return !filter.connection_ends && (!filter.drops || !subject.reason.empty()) &&
         matches_class(header, filter.class_) && matches_attribute(header, filter.attributes) &&
         (filter.reasons.empty() || std::ranges::contains(filter.reasons, subject.reason)) &&
         (!filter.tid || matches_tid(subject, *filter.tid));
}

bool TraceMatcher::match_record(const TraceRecord& record) {
  const auto to_view = [](const OptionalText& text) { return text ? *text : std::string_view(); };
  return match_record({.kind = !record.event ? Subject::Kind::mad
                               : record.event == TraceRecord::kConnectionEvent
                                   ? Subject::Kind::connection_end
                                   : Subject::Kind::state_change,
                       .time_us = record.get_time_since_epoch().count(),
                       .vf = to_view(record.vf),
                       .reason = to_view(record.reason),
                       .is_internal = record.own,
                       .pid = record.pid.value_or(0),
                       .guest_tid = record.guest_tid,
                       .wire_tid = record.wire_tid,
                       .guest_id = record.guest_id.value_or(CommId()),
                       .wire_id = record.wire_id.value_or(CommId()),
                       .mad = record.mad,
                       .peer_lid = record.peer_lid,
                       .peer_gid = record.peer_gid.value_or(Gid())});
}

}  // namespace madtun
