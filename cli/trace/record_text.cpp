#include "cli/trace/record_text.hpp"

#include <ctime>
#include <format>

#include "mad/names.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

const tm& convert_to_local_time(std::chrono::microseconds time) {
  static time_t cached_seconds = -1;
  static tm local{};
  if (std::exchange(cached_seconds, time / 1s) != time / 1s) localtime_r(&cached_seconds, &local);
  return local;
}

std::string format_tid(std::optional<Tid> tid) { return tid ? format_hex(tid->value(), 8) : "-"; }
std::string format_pkey(std::optional<Pkey> pkey) { return pkey ? to_string(*pkey) : "-"; }

}  // namespace

std::string format_local_date(std::chrono::microseconds time) {
  const tm& local = convert_to_local_time(time);
  return std::format("{}-{:02}-{:02}", local.tm_year + 1900, local.tm_mon + 1, local.tm_mday);
}

std::string format_local_time(std::chrono::microseconds time) {
  const tm& local = convert_to_local_time(time);
  return std::format("{:02}:{:02}:{:02}.{:06}", local.tm_hour, local.tm_min, local.tm_sec,
                     (time % 1s).count());
}

std::string format_duration(int64_t microseconds) {
  const auto value = static_cast<double>(microseconds);
  if (std::abs(value) < 1e3) return std::format("{} us", microseconds);
  return std::abs(value) < 999'950 ? std::format("{:.1f} ms", value / 1e3)
                                   : std::format("{:.1f} s", value / 1e6);
}

std::string format_process(const TraceRecord& record) {
  if (!record.uid) return "";
  const std::string id =
      record.pid ? std::format("pid {}", *record.pid) : std::format("uid {}", *record.uid);
  return record.command ? std::format("{} ({})", id, *record.command) : id;
}

std::string format_peer(const TraceRecord& record) {
  return record.peer_gid ? to_string(*record.peer_gid)
                         : std::format("lid {}", record.peer_lid.value());
}

std::string format_event(const TraceRecord& record) {
  const std::string detail = record.detail.value_or("");
  if (record.event != TraceRecord::kConnectionEvent)
    return std::format("{} {}: {}", record.vf ? "vf" : "port", record.vf.value_or(record.port),
                       detail);
  const auto format_id = [](std::optional<CommId> id) {
    return id ? format_hex(id->value(), 8) : "-";
  };
  return std::format("connection {}/{}{}{} ended: {}", format_id(record.guest_id),
                     format_id(record.wire_id), record.uid ? " of " : "", format_process(record),
                     detail);
}

// The TID, the P_Key and the communication ID are printed as guest/wire, with "-" for a side that
// the MAD did not reach.
std::string format_record(const TraceRecord& record) {
  std::string line = std::format("{} {:8} ", format_local_time(record.get_time_since_epoch()),
                                 record.vf.value_or(record.own ? "(own)" : "-"));
  if (record.event) return line + "--  " + format_event(record);
  const auto output = std::back_inserter(line);
  std::format_to(output, "{:3} {} {} {} {} {}{}{} tid {}/{} pkey {}/{}", record.direction,
                 record.class_, record.method, record.attribute,
                 record.is_inbound() ? "from" : "to", format_peer(record), record.uid ? " " : "",
                 format_process(record), format_tid(record.guest_tid), format_tid(record.wire_tid),
                 format_pkey(record.guest_pkey), format_pkey(record.wire_pkey));
  if (record.vlan) std::format_to(output, " vlan {}", record.vlan->value());
  if (record.size > kMadSize) std::format_to(output, " {} bytes", record.size);
  if (record.hidden_records != 0) std::format_to(output, " ({} hidden)", record.hidden_records);
  const Status status = record.mad.header().get_status_code();
  if (status != Status::ok) std::format_to(output, " [{}]", get_status_name(status));
  if (record.response_us) std::format_to(output, " after {} us", *record.response_us);
  if (record.queued_us) std::format_to(output, " queued {} us", *record.queued_us);
  return line + ": " + record.format_verdict();
}

}  // namespace madtun
