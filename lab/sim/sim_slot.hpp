// One of ibsim's ten client slots: a control socket and a data socket, attached to a node.
//
// ibsim blocks while a client's queue is full, so every wait in this class also reads.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "lab/sim/sim_records.hpp"
#include "os/fd.hpp"

namespace madtun {

class SimSlot {
 public:
  enum class Query : uint32_t { node_info = 7, port_info = 8, pkeys = 10 };
  using Data = Octets<64>;

  // Only one slot of a node can listen, which means receive requests. Returns null if a live
  // process has that one; throws if there is no simulator, no such node or no slot.
  static std::unique_ptr<SimSlot> open(const std::string& simulator, const std::string& node,
                                       bool listening);
  ~SimSlot();

  int get_fd() const { return data_.get(); }
  Data query(Query query_type);
  void set_is_sm(bool is_sm);

  void send(const SimRecord& record) { unsent_.push_back(record); }
  bool has_unsent() const { return !unsent_.empty(); }
  // write_some() writes until the socket's buffer is full. read_some() reads one batch.
  void write_some();
  void read_some();
  std::deque<SimRecord>& get_received() { return received_; }

 private:
  struct Control;

  explicit SimSlot(std::string simulator);
  bool call(Control& control);
  bool connect(const std::string& node, bool listening);
  void disconnect(uint32_t slot);
  void free_dead_slots();
  std::string get_claim_name(uint32_t slot) const;

  std::string simulator_;
  pid_t owner_;
  uint32_t client_ = 0;  // In socket names: the pid, with a counter in the upper bits.
  uint32_t slot_ = 0;
  bool is_sm_ = false;
  Fd control_;
  Fd data_;
  Fd claim_;  // Bound while this process has the slot, as a liveness marker.
  std::deque<SimRecord> unsent_;
  std::deque<SimRecord> received_;
};

}  // namespace madtun
