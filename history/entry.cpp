#include "history/entry.hpp"

#include <format>

#include "mad/names.hpp"
#include "mad/rdma_cm.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

Mad read_stored_mad(const HistoryRecord& record) {
  return Mad(Bytes(record.payload).first(std::min<size_t>(record.size, kMadSize)));
}

template <class T>
std::optional<T> get_if_flag(const HistoryRecord& record, uint8_t flag, const T& value) {
  return record.has_flag(flag) ? std::optional(value) : std::nullopt;
}

// `output` is a TraceRecord or a ConnectionStatus.
void set_process_fields(const RecordedProcess& process, auto& output) {
  if (process.uid == RecordedProcess::kNoUid) return;
  output.pid = to_optional_id(process.pid);
  output.uid = process.uid;
  output.command = to_optional_text(process.command.get_text());
}

std::string describe_connection_end(const ConnectionEnd& end) {
  constexpr std::pair<std::string_view, std::string_view> kDescriptions[] = {
      {"resolved", "the SIDR request was answered"},
      {"process_exited", "its process exited"},
      {"vf_changed", "the VF was suspended, or its settings no longer allow it"},
      {"vf_removed", "the VF was removed"},
      {"adapter_removed", "the adapter was removed"},
      {"send_failed", "the request could not be sent"},
      {"replaced", "the guest reused its ID, or needed its entry for a new connection"}};
  const std::string_view cause = end.cause.get_text(), side = end.ended_by.get_text();
  if (cause == "disconnected") return std::format("disconnected by the {}", side);
  if (cause == "rejected") {
    return std::format(
        "rejected by the {}: {}", side,
        describe_reject_code(end.reject_code, end.last_state.get_text() == "resolving"));
  }
  if (cause == "timed_out") return std::format("timed out in state {}", end.last_state.get_text());
  const auto entry =
      std::ranges::find_if(kDescriptions, [&](const auto& pair) { return pair.first == cause; });
  return std::string(entry != std::end(kDescriptions) ? entry->second : cause);
}

void set_mad_fields(const HistoryRecord& stored, TraceRecord& record) {
  using Record = HistoryRecord;
  record.mad = read_stored_mad(stored);
  const MadHeader& header = record.mad.header();
  record.direction = stored.has_flag(Record::kInbound) ? "in" : "out";
  record.class_ = get_class_name(header.mgmt_class);
  record.method = get_method_name(header.mgmt_class, header.method);
  record.attribute = get_attribute_name(header.mgmt_class, header.attr_id);
  record.status = static_cast<unsigned>(header.get_status_code());
  record.verdict =
      stored.verdict < std::size(kVerdictNames) ? kVerdictNames[stored.verdict] : "unknown";
  record.reason = to_optional_text(get_reason_name(stored.reason));
  record.guest_tid = get_if_flag(stored, Record::kHasGuestSide, stored.guest_tid);
  record.wire_tid = get_if_flag(stored, Record::kHasWireSide, stored.wire_tid);
  record.guest_pkey = to_optional_id(stored.guest_pkey);
  record.wire_pkey = to_optional_id(stored.wire_pkey);
  record.local_lid = stored.local_lid;
  record.peer_lid = stored.peer_lid;
  record.local_gid = to_optional_id(stored.local_gid);
  record.peer_gid = get_if_flag(stored, Record::kHasGrh, stored.peer_gid);
  record.vlan = to_optional_id(stored.vlan);
  record.sl = stored.sl;
  record.response_us = get_if_flag<int64_t>(stored, Record::kHasResponseTime, stored.delay_us);
  record.queued_us = get_if_flag<int64_t>(stored, Record::kHasQueueTime, stored.delay_us);
  record.own = stored.has_flag(Record::kInternal);
  record.size = stored.size;
  record.hidden_records = stored.hidden_record_count;
}

}  // namespace

std::string_view get_reason_name(uint16_t code) {
  const auto* const position = std::ranges::find(kReasonCodes, code);
  if (position == std::end(kReasonCodes)) return "unknown";
  return get_reason_info(static_cast<Reason>(position - kReasonCodes)).name;
}

std::string describe_reject_code(uint16_t code, bool is_sidr) {
  constexpr std::pair<uint16_t, std::string_view> kNames[] = {
      {1, "no QP available"},
      {CmRej::kNoResources, "no resources"},
      {CmRej::kTimeout, "timeout"},
      {CmRej::kUnsupported, "unsupported request"},
      {CmRej::kInvalidCommId, "invalid communication ID"},
      {CmRej::kNoSuchService, "invalid service ID"},
      {CmRej::kInvalidTransportType, "invalid transport service type"},
      {CmRej::kStaleConnection, "stale connection"},
      {12, "primary remote port GID rejected"},
      {13, "primary remote port LID rejected"},
      {26, "invalid path MTU"},
      {CmRej::kByConsumer, "consumer reject"}};
  if (is_sidr) {
    return code == CmSidrRep::kNoSuchService ? "invalid service ID (status 1)"
                                             : std::format("status {}", code);
  }
  for (const auto& [value, name] : kNames) {
    if (value == code) return std::format("{} (reason {})", name, code);
  }
  return std::format("reason {}", code);
}

TraceFilter::Subject make_filter_subject(const HistoryEntry& entry, Mad& mad) {
  const HistoryRecord& record = entry.record;
  using Kind = TraceFilter::Subject::Kind;
  mad.assign(record.payload);
  const bool has_process = record.process.uid != RecordedProcess::kNoUid;
  return {.kind = record.kind == RecordKind::mad            ? Kind::mad
                  : record.kind == RecordKind::state_change ? Kind::state_change
                                                            : Kind::connection_end,
          .time_us = record.time_us,
          .vf = entry.label.vf.get_text(),
          .reason = get_reason_name(record.reason),
          .is_internal = record.has_flag(HistoryRecord::kInternal),
          .pid = has_process ? record.process.pid : 0,
          .guest_tid = get_if_flag(record, HistoryRecord::kHasGuestSide, record.guest_tid),
          .wire_tid = get_if_flag(record, HistoryRecord::kHasWireSide, record.wire_tid),
          .guest_id = record.guest_id,
          .wire_id = record.wire_id,
          .mad = mad,
          .peer_lid = record.peer_lid,
          .peer_gid = record.peer_gid};
}

TraceRecord make_trace_record(const HistoryEntry& entry) {
  const HistoryRecord& stored = entry.record;
  TraceRecord record{.time = static_cast<double>(stored.time_us) / 1e6,
                     .port = std::string(entry.label.port.get_text()),
                     .vf = to_optional_text(entry.label.vf.get_text())};
  set_process_fields(stored.process, record);
  record.guest_id = to_optional_id(stored.guest_id);
  record.wire_id = to_optional_id(stored.wire_id);
  if (stored.kind == RecordKind::mad) {
    set_mad_fields(stored, record);
  } else if (stored.kind == RecordKind::state_change) {
    const auto change = stored.get_payload<StateChange>();
    record.event = change.subject.get_text();
    record.cause = to_optional_text(change.cause.get_text());
    record.detail = change.description.get_text();
  } else {
    const auto end = stored.get_payload<ConnectionEnd>();
    record.event = TraceRecord::kConnectionEvent;
    record.cause = end.cause.get_text();
    record.detail = describe_connection_end(end);
  }
  return record;
}

ConnectionStatus make_connection_status(const HistoryEntry& entry) {
  const HistoryRecord& record = entry.record;
  const auto end = record.get_payload<ConnectionEnd>();
  const auto format_id = [](CommId id) { return id ? format_hex(id.value(), 8) : OptionalText(); };
  const bool is_active = end.role.get_text() == "active";
  const std::optional<PortSpace> space = get_port_space(end.service_id);
  const auto server = space ? get_service_port(end.service_id) : std::optional<uint16_t>();
  const auto client = to_optional_id(end.src_port);
  ConnectionStatus status{.vf = std::string(entry.label.vf.get_text()),
                          .role = std::string(end.role.get_text()),
                          .state = std::string(end.last_state.get_text()),
                          .guest_id = format_id(record.guest_id),
                          .wire_id = format_id(record.wire_id),
                          .peer_id = format_id(end.peer_id),
                          .peer_lid = to_optional_id(record.peer_lid),
                          .peer_gid = to_optional_id(record.peer_gid),
                          .pkey = record.wire_pkey,
                          .vlan = to_optional_id(record.vlan),
                          .service_id = format_hex(end.service_id, 16),
                          .age_seconds = end.duration_us / 1'000'000,
                          .local_gid = to_optional_id(record.local_gid),
                          .port_space = space ? get_port_space_name(*space) : OptionalText(),
                          .local_port = is_active ? client : server,
                          .peer_port = is_active ? server : client,
                          .local_address = to_optional_id(end.local_address),
                          .peer_address = to_optional_id(end.peer_address)};
  set_process_fields(record.process, status);
  return status;
}

ClosedConnection make_closed_connection(const HistoryEntry& entry) {
  const auto end = entry.record.get_payload<ConnectionEnd>();
  return {make_connection_status(entry), static_cast<double>(entry.record.time_us) / 1e6,
          std::string(end.ended_by.get_text()), std::string(end.cause.get_text()),
          describe_connection_end(end)};
}

HistoryEntry make_loss_entry(RecordKind kind, uint64_t lost_count) {
  HistoryEntry entry{.record = {.kind = kind}};
  entry.record.set_payload(LostRecords{lost_count});
  return entry;
}

}  // namespace madtun
