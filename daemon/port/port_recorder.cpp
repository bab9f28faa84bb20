#include "daemon/port/port_recorder.hpp"

#include <fmt/format.h>

#include "demux/cm/connection_table.hpp"
#include "mad/secrets.hpp"

namespace madtun {
namespace {

static_assert([] {
  for (size_t index = 0; index < std::size(kVerdictNames); ++index) {
    if (kVerdictNames[index] != get_name(static_cast<Action>(index))) return false;
  }
  return std::size(kVerdictNames) == std::to_underlying(Action::defer);
}());

uint8_t make_record_flags(const Event& event) {
  using Record = HistoryRecord;
  return static_cast<uint8_t>(
      (event.direction == Direction::in ? Record::kInbound : 0) |
      (event.is_internal ? Record::kInternal : 0) | (event.guest ? Record::kHasGuestSide : 0) |
      (event.wire ? Record::kHasWireSide : 0) | (event.peer.has_grh != 0 ? Record::kHasGrh : 0) |
      (event.response_time ? Record::kHasResponseTime : 0) |
      (event.queue_time ? Record::kHasQueueTime : 0) |
      (event.is_unfiltered ? Record::kUnfiltered : 0));
}

// The next record is usually adjacent, and is in no cache once the history has wrapped around.
void prefetch_later_record(const HistoryRecord& record) {
  constexpr size_t kDistance = 3 * sizeof(HistoryRecord), kCacheLineSize = 64;
  const auto address = reinterpret_cast<uintptr_t>(&record) + kDistance;
  for (size_t offset = 0; offset < sizeof record; offset += kCacheLineSize)
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), /*rw=*/1);
}

HistoryRecord make_connection_record(const Vf& vf, const Connection& connection,
                                     ConnectionEnding ending, Time now) {
  const Route& route = connection.route;
  HistoryRecord record{.local_gid = route.local.gid ? route.local.gid : vf.get_gid(),
                       .peer_gid = connection.peer_gid,
                       .guest_id = connection.guest_id,
                       .wire_id = connection.wire_id,
                       .wire_pkey = route.pkey,
                       .peer_lid = route.peer.lid,
                       .vlan = route.local.vlan,
                       .kind = RecordKind::connection_end};
  const std::string_view role = connection.role == Role::active ? "active" : "passive";
  record.set_payload(ConnectionEnd{
      role, get_name(ending.ended_by), get_name(ending.last_state), get_name(ending.cause),
      connection.service_id, (now - connection.start_time) / 1us, connection.local_address,
      connection.peer_address, connection.peer_id, connection.src_port, ending.reject_code});
  return record;
}

}  // namespace

PortRecorder::Streams::Streams(Tracer& tracer, uint64_t vf_instance, const std::string& vf,
                               const std::string& port)
    : instance(vf_instance), vf_hash(LiveIndex::hash_vf_name(vf)), tracer_(tracer) {
  for (size_t index = 0; index < streams_.size(); ++index) {
    streams_[index] = &tracer.open_stream(
        {instance, std::string_view(vf), std::string_view(port), static_cast<StreamKind>(index)});
  }
}

PortRecorder::Streams::~Streams() {
  for (Tracer::Stream* stream : streams_) tracer_.close_stream(*stream);
}

void PortRecorder::set_port_name(const std::string& name) {
  if (!tracer_.is_enabled() || (port_streams_ && name == port_name_)) return;
  const bool is_first = !port_streams_;
  port_streams_.emplace(tracer_, 0, "", port_name_ = name);
  vf_streams_.clear();
  if (is_first)
    record_state_change(*port_streams_, "port", "", "opened by madtund " MADTUN_VERSION);
}

// The VF's streams stay those of its previous instance until record_vf_state(), so that the drops
// and the ends of connections that the change causes are not shown to the new owner.
PortRecorder::Streams& PortRecorder::get_vf_streams(const Vf& vf) {
  if (const auto it = vf_streams_.find(vf.id); it != vf_streams_.end()) return *it->second;
  return *(vf_streams_[vf.id] =
               std::make_unique<Streams>(tracer_, vf.policy.instance, vf.policy.name, port_name_));
}

void PortRecorder::remove_vf(VfId vf) {
  const auto it = vf_streams_.find(vf);
  if (it == vf_streams_.end()) return;
  record_state_change(*it->second, "vf", "removed", "removed from the port");
  vf_streams_.erase(it);
}

void PortRecorder::update_vfs() {
  std::vector<VfId> removed;
  for (const auto& [id, streams] : vf_streams_) {
    if (router_.get_vfs().find(id) == nullptr) removed.push_back(id);
  }
  for (const VfId id : removed) remove_vf(id);
  for (const Vf* vf : router_.get_vfs().get_all()) record_vf_state(*vf);
}

void PortRecorder::add_process(AttachmentId attachment, const Vf& vf,
                               const Credentials& credentials, Bytes command) {
  RecordedProcess process{static_cast<uint32_t>(credentials.pid), credentials.uid};
  const size_t size = std::min(command.size(), process.command.characters.size());
  for (size_t index = 0; index < size && command[index] != 0; ++index) {
    const bool is_printable = command[index] >= ' ' && command[index] <= '~';
    process.command.characters[index] = is_printable ? static_cast<char>(command[index]) : '?';
  }
  processes_[attachment] = {process, vf.policy.instance};
}

void PortRecorder::remove_process(AttachmentId attachment) {
  detaching_process_ = AttachmentId::none;
  const auto it = processes_.find(attachment);
  if (it == processes_.end() || !std::exchange(it.value().is_attached, false)) return;
  detached_processes_.push_back(attachment);
  if (detached_processes_.size() <= kMaxDetachedProcesses) return;
  processes_.erase(detached_processes_.front());
  detached_processes_.pop_front();
}

const PortRecorder::Process* PortRecorder::find_process(AttachmentId attachment) const {
  const auto it = processes_.find(attachment);
  return it != processes_.end() ? &it->second : nullptr;
}

// A batch of MADs has one time, and the system clock is rarely set, so this usually reads no clock.
int64_t PortRecorder::convert_to_unix_time_us(Time time) {
  constexpr Duration kOffsetLifetime = 100ms, kMaxReadError = 1ms;
  if (time == converted_time_) return converted_time_us_;
  if (time >= clock_offset_expiry_) {
    const Duration offset =
        std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
    // A smaller difference is the delay between the two reads, and would reorder the records.
    if (std::chrono::abs(offset - clock_offset_) > kMaxReadError) clock_offset_ = offset;
    clock_offset_expiry_ = time + kOffsetLifetime;
  }
  converted_time_ = time;
  return converted_time_us_ = (time.time_since_epoch() + clock_offset_) / 1us;
}

void PortRecorder::record_mad(const Event& event) {
  if (!port_streams_) return;
  const AttachmentId attachment =
      event.attachment != AttachmentId::none ? event.attachment : event.recipient;
  const Process* const process = find_process(attachment);
  const Streams* streams = event.vf != nullptr ? &get_vf_streams(*event.vf) : &*port_streams_;
  // A request of the VF's previous owner may end after the transfer.
  if (streams->has_predecessor && attachment != AttachmentId::none &&
      (process == nullptr || (!process->is_attached && process->instance != streams->instance))) {
    streams = &*port_streams_;
  }
  Tracer::Stream& stream =
      streams->get_stream(event.verdict.is_failure() ? StreamKind::drops : StreamKind::mads);
  const int64_t time_us = convert_to_unix_time_us(router_.get_time());
  const Event::Side guest = event.guest.value_or(Event::Side());
  const Event::Side wire = event.wire.value_or(Event::Side());
  const Duration delay = event.queue_time.value_or(event.response_time.value_or(0s));

  HistoryRecord& record = tracer_.begin_record(stream);
  prefetch_later_record(record);
  record.time_us = time_us;
  record.guest_tid = guest.tid;
  record.wire_tid = wire.tid;
  record.local_gid = event.local.gid;
  record.peer_gid = event.peer.has_grh != 0 ? event.peer.gid : Gid();
  record.process = process != nullptr ? process->recorded : RecordedProcess();
  record.size = static_cast<uint32_t>(event.mad->size());
  record.hidden_record_count = static_cast<uint32_t>(event.hidden_record_count);
  record.delay_us = static_cast<uint32_t>(delay / 1us);
  record.guest_id = event.guest_id;
  record.wire_id = event.wire_id;
  record.guest_pkey = guest.pkey;
  record.wire_pkey = wire.pkey;
  record.local_lid = router_.get_port().lid;
  record.peer_lid = event.peer.lid;
  record.vlan = event.local.vlan;
  record.reason = kReasonCodes[std::to_underlying(event.verdict.reason)];
  record.kind = RecordKind::mad;
  record.verdict = std::to_underlying(event.verdict.action);
  record.sl = event.peer.sl;
  record.flags = make_record_flags(event);
  record.reserved = 0;
  copy_without_secrets(*event.mad, record.payload);
  tracer_.commit_record(stream, streams->vf_hash, event.mad);
}

void PortRecorder::append_event(Streams& streams, const HistoryRecord& record) {
  Tracer::Stream& stream = streams.get_stream(StreamKind::events);
  HistoryRecord& stored = tracer_.begin_record(stream);
  constexpr size_t kOffset = offsetof(HistoryRecord, time_us);  // Only `sequence` precedes it.
  std::memcpy(reinterpret_cast<char*>(&stored) + kOffset,
              reinterpret_cast<const char*>(&record) + kOffset, sizeof record - kOffset);
  tracer_.commit_record(stream, streams.vf_hash);
}

void PortRecorder::record_connection_end(const Vf& vf, const Connection& connection,
                                         AttachmentId attachment, ConnectionEnding ending) {
  if (!port_streams_) return;
  HistoryRecord record = make_connection_record(vf, connection, ending, router_.get_time());
  record.time_us = convert_to_unix_time_us(router_.get_time());
  if (attachment == AttachmentId::none && ending.cause == EndCause::process_exited)
    attachment = detaching_process_;
  if (const Process* process = find_process(attachment)) record.process = process->recorded;
  append_event(get_vf_streams(vf), record);
}

HistoryEntry PortRecorder::make_connection_entry(const Vf& vf, const Connection& connection) const {
  HistoryEntry entry{.label = {.vf = std::string_view(vf.policy.name)},
                     .record = make_connection_record(
                         vf, connection, {.last_state = connection.state}, Clock::now())};
  if (const Process* process = find_process(router_.find_attachment(connection)))
    entry.record.process = process->recorded;
  return entry;
}

void PortRecorder::record_state_change(Streams& streams, std::string_view subject,
                                       std::string_view cause, std::string_view description) {
  HistoryRecord record{.time_us = convert_to_unix_time_us(Clock::now()),
                       .kind = RecordKind::state_change};
  record.set_payload(StateChange{subject, cause, description});
  append_event(streams, record);
}

void PortRecorder::record_vf_state(const Vf& vf) {
  if (!port_streams_) return;
  const bool has_new_instance = get_vf_streams(vf).instance != vf.policy.instance;
  if (has_new_instance) remove_vf(vf.id);
  Streams& streams = get_vf_streams(vf);
  streams.has_predecessor |= has_new_instance;
  const std::string state = describe_vf_state(vf, router_.get_port());
  if (std::exchange(streams.last_state, state) == state) return;
  const bool is_routine = vf.inactive_reason == InactiveReason::registering;
  record_state_change(streams, "vf", is_routine ? "" : get_vf_state_info(vf.inactive_reason).reason,
                      state);
}

void PortRecorder::record_port_state(const Port& port, const std::string& wire_error) {
  if (!port_streams_) return;
  std::string state = port.is_active()                ? "active"
                      : port.state == LinkState::down ? "down"
                                                      : "initialising";
  if (!port.is_roce() && port.is_active())
    state += fmt::format(", lid {}, SM at lid {}", port.lid.value(), port.sm_lid.value());
  if (!wire_error.empty()) state += ": " + wire_error;
  if (std::exchange(port_streams_->last_state, state) == state) return;
  const char* const cause = !wire_error.empty() ? "port_error"
                            : port.is_active()  ? ""
                                                : "link_down";
  record_state_change(*port_streams_, "port", cause, state);
}

void PortRecorder::record_sm_state() {
  if (router_.is_sm_silent() == is_sm_silent_ || !port_streams_) return;
  is_sm_silent_ = !is_sm_silent_;
  record_state_change(*port_streams_, "sm", is_sm_silent_ ? "sm_silent" : "",
                      fmt::format("the SM at lid {} {}", router_.get_port().sm_lid.value(),
                                  is_sm_silent_ ? "does not respond" : "responds again"));
}

void PortRecorder::record_sm_change() {
  if (port_streams_)
    record_state_change(*port_streams_, "sm", "", "the adapter reports a new or restarted SM");
}

void PortRecorder::record_port_closed() {
  if (port_streams_)
    record_state_change(*port_streams_, "port", "port_closed", "closed by madtund");
}

}  // namespace madtun
