// Reads a port's state. It goes through sysfs and the adapter's firmware, so it can block.
#pragma once

#include "sqp/gid_table_reader.hpp"
#include "sqp/host_monitor.hpp"
#include "sqp/primary_addresses.hpp"
#include "sqp/wire.hpp"

struct ibv_context;

namespace madtun {

class UmadCa;

struct PortSnapshot {
  // A port that is absent or unusable is reported as down. It keeps the link layer of the first
  // successful read, so that a RoCE port is not treated as InfiniBand meanwhile.
  Port port;
  std::optional<PortIdentity> identity;  // With its current name. Empty if it is unusable.
  std::string error_message;             // Why the port is unusable although it is present.

  bool operator==(const PortSnapshot&) const = default;
};

class PortReader {
 public:
  explicit PortReader(const HostPort& port);

  // Finds the port by its current name. The verbs context of a failed device is permanently
  // invalid, so this also reopens it, which changes get_event_fd().
  PortSnapshot read();

  // Readable when the adapter has events. It is negative if there is no verbs device, as in the
  // lab.
  int get_event_fd() const;
  // Readable from a change of the host until the next read(). It is negative until the port has had
  // a verbs device.
  int get_change_fd() const;
  // Reads the adapter's pending events, and returns true if one may indicate a new SM.
  bool read_events(bool has_fd_failed);

 private:
  PortSnapshot make_error_snapshot(std::string error_message) const;
  PortSnapshot make_absent_snapshot() const;
  Port read_port(const UmadCa& ca);
  void open_verbs();
  void close_verbs_if_unregistered();
  void read_verbs(Port& port);

  PortIdentity identity_;
  bool was_mlx4_master_;
  std::optional<LinkLayer> link_layer_;
  bool grh_required_ = false;
  PrimaryAddressReader address_reader_;
  bool has_tried_verbs_ = false;
  bool needs_reopening_ = false;
  bool is_unregistering_ = false;  // Its uverbs device is deleted, and the adapter is still listed.
  std::optional<HostMonitor> monitor_;
  GidTableReader gid_reader_;
  std::unique_ptr<ibv_context, int (*)(ibv_context*)> verbs_;
};

}  // namespace madtun
