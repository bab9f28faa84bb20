// Groups trace records into flows: a transaction or a connection, from its start to its end.
//
// Records are first grouped into exchanges, by the IDs that one port knows. Two exchanges are the
// ends of one flow if the ID that one sent on the wire is the ID that the other received. That
// joins two hosts' captures, and also two VFs of one port.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>

#include "control/trace_record.hpp"

namespace madtun {

// The records of a flow at one of its ends.
struct Exchange {
  size_t port_index = 0;  // Identifies the capture, the host and the port.
  bool is_cm = false;
  bool is_initiator = false;
  bool is_finished = false;  // A further request with its ID starts another exchange.
  uint32_t link_id = 0;      // The initiator's TID or communication ID on the wire, if it is known.
  std::vector<TraceRecord> records;
};

struct Flow {
  struct Step {
    const TraceRecord* record;
    bool is_far;      // It belongs to `far_end`.
    int64_t time_us;  // On the clock of `near_end`.
  };

  std::shared_ptr<const Exchange> near_end;
  std::shared_ptr<const Exchange> far_end;  // If it is set, `near_end` is the initiator.
  int64_t clock_offset_us = 0;  // The least correction that puts each receipt after its send.
  std::vector<Step> steps;      // In order of time.
};

// Whether `record` repeats a guest's request to report the lack of its response.
bool is_missing_response(const TraceRecord& record);

class FlowAssembler {
 public:
  struct Sender {
    std::string process;
    size_t mad_count = 0;
  };

  void add_record(TraceRecord record, size_t source_index);
  // Removes the flows that are complete at `now_us`, or all of them if it is nullopt. They are in
  // the order of their start.
  std::vector<Flow> pop_flows(std::optional<int64_t> now_us);

  // Returns the other process of the record's VF that sent the most MADs in the interval.
  Sender find_busiest_sender(size_t port_index, const TraceRecord& record, int64_t start_us,
                             int64_t end_us) const;
  // Returns the faults of the port, its SM and `vf` that exist at `start_us` or begin by `end_us`.
  std::vector<const TraceRecord*> list_faults(size_t port_index, const OptionalText& vf,
                                              int64_t start_us, int64_t end_us) const;

 private:
  enum class KeyKind : uint8_t {
    guest_tid,
    wire_tid,
    served_tid,
    peer_tid,
    guest_id,
    wire_id,
    peer_id
  };
  // The port's index, the kind, the ID's scope such as a process or a peer, and the ID.
  using Key = std::tuple<size_t, KeyKind, uint64_t, uint64_t>;
  using ExchangePtr = std::shared_ptr<Exchange>;
  struct SendTimes {
    std::string process;
    std::deque<int64_t> times_us;
  };

  ExchangePtr find_exchange(const Key& key) const;
  ExchangePtr create_exchange(size_t port_index, bool is_cm, bool is_initiator);
  void add_cm_record(size_t port_index, TraceRecord record);
  void add_initiator_record(size_t port_index, TraceRecord record);
  void add_responder_record(size_t port_index, TraceRecord record);
  void discard_old_context(int64_t now_us);

  std::map<std::tuple<size_t, std::string, std::string>, size_t> port_indexes_;
  std::list<ExchangePtr> exchanges_;
  std::map<Key, std::weak_ptr<Exchange>> by_key_;
  // Guests with identical queries share one request on the wire.
  std::multimap<Key, std::weak_ptr<Exchange>> by_wire_tid_;
  std::map<std::pair<size_t, std::string>, std::map<uint32_t, SendTimes>> senders_;
  std::map<std::pair<size_t, std::string>, std::deque<TraceRecord>> state_changes_;
};

}  // namespace madtun
