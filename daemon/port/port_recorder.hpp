// Writes one port's MADs, state changes and ends of connections to the history.
#pragma once

#include <tsl/robin_map.h>

#include <deque>

#include "daemon/port/tracer.hpp"
#include "demux/router.hpp"
#include "os/credentials.hpp"

namespace madtun {

class PortRecorder {
 public:
  // A request can outlive its process, so this many processes are remembered after they detach.
  static constexpr size_t kMaxDetachedProcesses = 1024;

  PortRecorder(Tracer& tracer, const Router& router) : tracer_(tracer), router_(router) {}

  // Nothing is recorded before the first call.
  void set_port_name(const std::string& name);
  // Call when the router has removed the VF.
  void remove_vf(VfId vf);
  // Calls remove_vf() or record_vf_state() for every VF.
  void update_vfs();

  // `command` is untrusted.
  void add_process(AttachmentId attachment, const Vf& vf, const Credentials& credentials,
                   Bytes command);
  // The connections that end until remove_process() is called are those of this process.
  void begin_detach(AttachmentId attachment) { detaching_process_ = attachment; }
  void remove_process(AttachmentId attachment);

  void record_mad(const Event& event);
  void record_connection_end(const Vf& vf, const Connection& connection, AttachmentId attachment,
                             ConnectionEnding ending);
  HistoryEntry make_connection_entry(const Vf& vf, const Connection& connection) const;

  // These three record only a state that has changed. The first also starts new streams if the VF
  // has a new instance, so call it after every change of a VF.
  void record_vf_state(const Vf& vf);
  void record_port_state(const Port& port, const std::string& wire_error);
  void record_sm_state();
  void record_sm_change();
  void record_port_closed();

 private:
  // The open streams of a VF, or of the port.
  class Streams {
   public:
    Streams(Tracer& tracer, uint64_t vf_instance, const std::string& vf, const std::string& port);
    Streams(const Streams&) = delete;
    ~Streams();

    Tracer::Stream& get_stream(StreamKind kind) const {
      return *streams_[std::to_underlying(kind)];
    }

    const uint64_t instance;
    const uint32_t vf_hash;
    bool has_predecessor = false;  // The VF had another instance, and so another owner.
    std::string last_state;

   private:
    Tracer& tracer_;
    std::array<Tracer::Stream*, 3> streams_{};
  };
  struct Process {
    RecordedProcess recorded;
    uint64_t instance = 0;  // Of its VF when it attached.
    bool is_attached = true;
  };

  Streams& get_vf_streams(const Vf& vf);
  const Process* find_process(AttachmentId attachment) const;
  int64_t convert_to_unix_time_us(Time time);
  void record_state_change(Streams& streams, std::string_view subject, std::string_view cause,
                           std::string_view description);
  void append_event(Streams& streams, const HistoryRecord& record);

  Tracer& tracer_;
  const Router& router_;
  std::string port_name_;
  std::optional<Streams> port_streams_;  // Empty if nothing is recorded.
  tsl::robin_map<VfId, std::unique_ptr<Streams>> vf_streams_;
  tsl::robin_map<AttachmentId, Process> processes_;
  std::deque<AttachmentId> detached_processes_;
  AttachmentId detaching_process_{};
  bool is_sm_silent_ = false;
  // The result of convert_to_unix_time_us() for its last argument.
  Time converted_time_;
  int64_t converted_time_us_ = 0;
  Time clock_offset_expiry_;
  Duration clock_offset_{};
};

}  // namespace madtun
