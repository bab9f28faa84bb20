#include "daemon/port/owner_view.hpp"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "demux/verdict.hpp"
#include "policy/reason.hpp"

namespace madtun {
namespace {

bool is_reason_among(std::string_view name, std::initializer_list<Reason> reasons) {
  return std::ranges::any_of(reasons,
                             [&](Reason reason) { return get_reason_info(reason).name == name; });
}

TraceRecord remove_payload_and_peer(const TraceRecord& record) {
  const MadHeader& header = record.mad.header();
  return {.time = record.time,
          .port = record.port,
          .vf = record.vf,
          .direction = record.direction,
          .verdict = record.verdict,
          .reason = record.reason,
          .guest_tid = record.guest_tid,
          .local_lid = record.local_lid,
          .size = kMadSize,
          .mad = Mad::make_request(header.mgmt_class, header.class_version, header.method,
                                   header.attr_id)};
}

// Returns whether an inbound MAD that was dropped for `reason` is from, or about, a port outside
// the VF's partitions, VLANs or connections.
bool is_foreign_drop(std::string_view reason) {
  return is_reason_among(reason, {Reason::hidden, Reason::foreign_partition, Reason::wrong_vlan,
                                  Reason::limited_membership, Reason::wrong_sender});
}

}  // namespace

bool is_visible_to_owner(const Counters::Row& row) {
  return row.direction == Direction::out || !is_foreign_drop(get_reason_info(row.reason).name);
}

std::optional<TraceRecord> redact_for_owner(TraceRecord record) {
  if (record.own) return std::nullopt;
  if (record.is_inbound() && !record.reason) {
    // A deferred response has yet to be filtered. The result gets a record of its own.
    if (record.verdict != get_name(Action::forward)) return std::nullopt;
  } else if (record.is_inbound()) {
    if (is_foreign_drop(*record.reason)) return std::nullopt;
    // With these reasons, the record has the guest's own request.
    if (!is_reason_among(*record.reason, {Reason::no_response, Reason::no_path}) ||
        record.mad.header().is_response())
      return remove_payload_and_peer(record);
  }
  // The TIDs on the wire come from a table that all VFs of the port share.
  record.wire_tid.reset();
  record.mad.header().tid = record.guest_tid.value_or(Tid());
  record.hidden_records = 0;
  return record;
}

}  // namespace madtun
