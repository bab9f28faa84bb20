// The flight recorder: the history that all ports write, and the thread that sends it to clients.
//
// The routing thread only copies each record into the history, and adds it to the LiveIndex while a
// live trace runs. It formats nothing, applies no filter and wakes no thread: the trace thread
// polls the index while it has a live session. Call the member functions on the routing thread.
#pragma once

#include <mutex>
#include <thread>

#include "daemon/port/history_file.hpp"
#include "daemon/port/trace_session.hpp"
#include "history/writer.hpp"

namespace madtun {

class Tracer {
 public:
  using Stream = HistoryWriter::Stream;

  Tracer(const std::string& runtime_dir, size_t max_size);
  // Sends the remaining records to the live traces whose sockets have space.
  ~Tracer();

  bool is_enabled() const { return !file_.get_blocks().empty(); }
  // The result may be used on any thread. Both of these throw unless is_enabled().
  HistoryReader get_reader() const;
  std::weak_ptr<TraceSession> start_session(const ControlConnectionPtr& client,
                                            TraceSession::Options options);

  Stream& open_stream(const StreamLabel& label) { return writer_.open_stream(label); }
  void close_stream(Stream& stream) { writer_.close_stream(stream); }

  // The caller sets every field of the result except `sequence`, and then calls commit_record()
  // with the LiveIndex::hash_vf_name() of the stream, and the original MAD if there is one.
  HistoryRecord& begin_record(Stream& stream) { return writer_.begin_record(stream); }
  void commit_record(Stream& stream, uint32_t vf_hash, const Mad* mad = nullptr) {
    const uint32_t record_index = writer_.commit_record(stream);
    file_.report_usage(writer_.get_used_block_count());
    if (!index_) return;
    const uint64_t sequence = writer_.get_last_sequence();
    if (mad != nullptr && mad->header().mgmt_class == UMAD_CLASS_CM && !payload_token_.expired())
      index_->add_payload(sequence, *mad);
    constexpr uint32_t kHashMask = UINT32_MAX >> 2;
    index_->add_entry(sequence, {record_index, vf_hash & kHashMask,
                                 std::to_underlying(stream.get_label().kind) & 3U});
  }

 private:
  static constexpr Duration kPollInterval = 5ms;

  struct RunningSession {
    std::shared_ptr<TraceSession> session;
    std::shared_ptr<void> payload_token;
  };

  void run_sessions();

  HistoryFile file_;
  HistoryWriter writer_{file_.get_blocks(), file_.get_usable_count()};
  std::shared_ptr<LiveIndex> index_;   // Null until the first live trace.
  std::weak_ptr<void> payload_token_;  // Each trace with --payload holds it.

  std::mutex mutex_;  // Guards the next two members.
  std::vector<RunningSession> new_sessions_;
  bool is_stopping_ = false;
  EventFd wakeup_;
  std::thread thread_;  // Started with the first session.
};

}  // namespace madtun
