// Reads NodeInfo, PortInfo and NodeDescription from the port's subnet management agent (SMA).
//
// The router answers a VF's SMPs for its own port from these values. If it forwarded them, each
// would be a firmware command inside the routing thread's write(), and on a port that an M_Key
// protects, a violation that is reported to the SM. The service has no M_Key either, so it queries
// only after the port has changed, and stops at the first failed Get. The values from sysfs and
// verbs are then used instead.
#pragma once

#include <optional>

#include "sqp/umad_file.hpp"

namespace madtun {

class SmaReader {
 public:
  // Starts the queries if `port` has changed since the last call. It can block.
  void start_if_changed(const PortName& name, const Port& port);
  // Negative unless a query is outstanding. Call handle_response() when it is readable.
  int get_fd() const { return file_ ? file_->get_fd() : -1; }
  void handle_response();
  // Returns `port` with the SMA's attributes, if they have been read.
  Port apply_attributes(Port port) const;

 private:
  void send_next_query();
  void abort_queries();

  PortAttributes last_attributes_;
  SmaAttributes last_sma_;
  uint8_t port_number_ = 0;
  std::optional<UmadFile> file_;
  size_t response_count_ = 0;  // The number of Gets answered in this sequence.
  SmaAttributes partial_;
  std::optional<SmaAttributes> attributes_;
  bool has_qp0_ = true;
};

}  // namespace madtun
