// The SA records of this machine's programs: group memberships, service records and subscriptions.
//
// The host maintains them while the VF exists. But after a migration, or a save and restore, the
// machine has a new VF with no records, and its programs are not notified. So the agent records
// each write that the SA accepts, and repeats it on every new tunnel once the port is active. These
// are ordinary requests, which the host checks against its own policy, so it needs no state from
// the previous host and need not trust it. They are idempotent.
//
// One request is outstanding at a time. A refused record is retained, because the programs assume
// that it exists. It is retried on the next host, or when the port changes.
//
// The records are also saved to a file, so that they survive a restart of the agent.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "async/wait.hpp"
#include "guest/link.hpp"

namespace madtun {

class GuestRegistrations {
 public:
  // The host's maximum quota, for each of the three kinds of record.
  static constexpr size_t kMaxRecords = size_t{3} * 4096;

  // `port` must stay equal to the VF's last port update from the host.
  GuestRegistrations(Link& host, const Port& port, std::string path);
  ~GuestRegistrations();

  // Every MAD of a program is sent through this method, with a TID that is unique among the
  // programs. The TIDs of this class's own requests have zero in their top 16 bits.
  void send(const GuestPacket& packet);
  void on_response(const Mad& response);
  void on_host_lost();
  void on_port_changed();

  void run_expired_timers(Time now) { timers_.run_expired(now); }
  Time get_next_deadline() const { return timers_.get_next_deadline(); }

 private:
  // The attribute ID, and the fields that identify a record among those of one port.
  using Key = std::pair<uint16_t, std::vector<uint8_t>>;

  struct Record {
    //   registered --the tunnel closes--> missing --the SA accepts--> registered
    //   missing --the host or the SA refuses--> refused --the port changes--> missing
    enum class State : uint8_t { registered, missing, refused };

    Mad request;  // The request that restores the record.
    Time expires = kNever;
    State state = State::registered;
  };
  // The outstanding restore request.
  struct Attempt {
    Key key;
    Tid tid;
    std::optional<Status> status;  // Empty until the response arrives.
  };

  static Key make_key(const Mad& write);
  bool is_vf_write(const Mad& mad) const;
  void add_record(const Mad& request, const Mad& response);
  void remove_record(const Mad& request);
  Task<> restore_records();
  bool send_next_restore_request(const Key& previous_key);
  void schedule_save();
  void load_records();
  void save_records();

  Link& host_;
  const Port& port_;
  std::string path_;
  std::map<Key, Record> records_;
  std::deque<Mad> pending_requests_;  // The programs' additions that await a response.
  std::optional<Attempt> attempt_;
  // The programs' writes to the record of attempt_. They are deferred so that a leave cannot be
  // processed before the restoring join.
  std::vector<GuestPacket> deferred_writes_;
  uint32_t last_tid_ = 0;
  bool is_host_lost_ = true;
  TimerQueue timers_;
  CallbackTimer save_timer_{timers_, [this] { save_records(); }};
  Condition attempt_ended_{timers_}, port_changed_{timers_};
  Task<> restore_task_ = restore_records();
};

}  // namespace madtun
