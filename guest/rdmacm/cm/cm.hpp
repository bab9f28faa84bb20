// A communication manager for one process: reliable connections and SIDR, in both roles.
//
// It does no I/O and reads no clock. Messages and calls become Inputs, transitions.cpp defines the
// result of each, and all output goes to the Delegate. A transition takes O(log n) time.
//
// A message is matched to its connection by the local communication ID. A request has none, so it
// is matched by its sender's fields, which distinguish three cases:
//
//   the same id                    a retransmission
//   a QP that is in a connection   that connection is stale: the peer has lost its state
//   the QP and PSN of an old one   a late duplicate, to which a router may have given a new id
//
// After destroy(), a connection remains for as long as the protocol requires: to retransmit a DREQ,
// and to complete time-wait.
#pragma once

#include <unordered_map>

#include "async/timer_queue.hpp"
#include "guest/rdmacm/cm/connection.hpp"

namespace madtun::rdmacm {

class Cm {
 public:
  enum class Admission : uint8_t {
    accepted,
    no_listener,
    busy,  // The request is dropped, so the peer retransmits it.
  };

  // Its methods must not call the Cm.
  class Delegate {
   public:
    virtual ~Delegate() = default;
    virtual Time get_time() = 0;
    virtual uint32_t generate_random() = 0;
    virtual void send(const Path& path, const Mad& mad) = 0;
    // Must set `connection.owner` if it returns `accepted`.
    virtual Admission on_request(Connection& connection, const Mad& request) = 0;
    // Called only for a connection with an owner. `cause` is the received message, or null.
    virtual void on_event(const Connection& connection, CmEvent event, const Mad* cause) = 0;
  };

  explicit Cm(Delegate& delegate);

  // Each sends a request. The returned connection is valid until destroy(). The CM generates the
  // PSN.
  Connection& connect(uint32_t owner, const Path& path, uint64_t service_id,
                      const QpParameters& local, Bytes private_data);
  Connection& resolve_service(uint32_t owner, const Path& path, uint64_t service_id,
                              Bytes private_data);

  // These return false, with no effect, if the connection's state does not allow the call.
  bool accept(Connection& connection, const QpParameters& local, Bytes private_data);
  bool confirm(Connection& connection) { return apply_input(connection, Input::confirm); }
  // Call when data has arrived. Like an RTU, that proves that the peer received the REP.
  bool establish(Connection& connection) { return apply_input(connection, Input::rtu); }
  bool reject(Connection& connection, uint16_t reason, Bytes private_data);
  // Sends a DREQ, or a DREP if the peer has sent a DREQ.
  bool disconnect(Connection& connection) { return apply_input(connection, Input::disconnect); }
  void destroy(Connection& connection);

  // `path` is the path back to the sender. A REQ overrides the attributes that it contains.
  void receive(const Path& path, const Mad& mad);
  // Call by get_next_deadline(). Any other call may make that deadline earlier.
  void run_expired_timers() { timers_.run_expired(delegate_.get_time()); }
  Time get_next_deadline() const { return timers_.get_next_deadline(); }

  // The total size of the tables. It is zero once every connection is destroyed and idle.
  size_t count_entries() const { return by_local_id_.size() + by_remote_.size(); }

 private:
  // Every Connection in by_local_id_ is an Entry.
  struct Entry final : Connection, Timer {
    Entry(Cm& parent, const Connection& initial)
        : Connection(initial), Timer(parent.timers_), cm(parent) {}
    void on_expired() override { cm.on_timeout(*this); }
    Cm& cm;
  };
  struct RemoteKey {
    enum class Kind : uint8_t { comm_id, request_id, qp, qp_and_psn };

    Kind kind;
    Vlan vlan;  // Tenants on different VLANs may have the same address.
    Partition partition;
    Lid lid;
    Gid gid;  // Zero on InfiniBand, where most messages have no GRH.
    Guid ca_guid;
    uint64_t number;

    static RemoteKey make(const Connection& connection, Kind kind);
    bool operator==(const RemoteKey&) const = default;
  };
  struct RemoteHash : ScatterHash {
    using ScatterHash::ScatterHash;
    size_t operator()(const RemoteKey& key) const noexcept;
  };

  Connection& add_connection(const Connection& connection);
  void erase_if_finished(Connection& connection);
  Connection* find_by_remote_key(const Connection& pattern, RemoteKey::Kind kind) const;
  static void for_each_key(const Connection& connection, auto visitor);
  void set_state(Connection& connection, State state);
  void start_timer(Connection& connection);
  void on_timeout(Connection& connection);

  // `message` is the received message, or the message to send for Reply::caller_message.
  bool apply_input(Connection& connection, Input input, const Mad* message = nullptr);
  static Mad make_reply(const Connection& connection, Reply reply, const Mad* message);
  Connection& send_request(Connection& connection, State state, const Mad& request);

  void on_request(const Path& path, const Mad& request);
  bool handle_duplicate_request(const Connection& incoming, const Mad& request);
  bool disconnect_stale(const Connection& incoming);
  void on_first_rep(Connection& connection, const Mad& rep);
  void on_mra(Connection& connection, const CmMra& mra);
  Connection* find_connection(const Path& path, const Mad& mad);
  void respond_without_connection(const Path& path, const Mad& mad);

  Delegate& delegate_;
  TimerQueue timers_;
  std::unordered_map<CommId, Entry, IdHash> by_local_id_;
  std::unordered_map<RemoteKey, Connection*, RemoteHash> by_remote_;
};

}  // namespace madtun::rdmacm
