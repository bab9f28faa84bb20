// A port's special queue pairs, QP0 and QP1, and events about the port itself. No call blocks.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "mad/packet.hpp"
#include "mad/port.hpp"
#include "sqp/host_ports.hpp"

namespace madtun {

class CmSteering;

struct PortEvent {
  Port port;
  bool sm_changed = false;  // The adapter reported a new SM, which `port` may not show.
  // The wire was closed since the last event, so earlier requests get no response and no timeout.
  bool was_closed = false;
  std::string error_message;             // The wire's error message, or empty.
  std::optional<PortIdentity> identity;  // With its current name. Empty if it is absent.
};

class Wire {
 public:
  virtual ~Wire() = default;

  // Readable while received packets are pending.
  virtual int get_fd() const = 0;
  virtual size_t poll(std::span<WirePacket> packets) = 0;
  // Returns false if packets are pending although get_fd() is not readable.
  virtual bool arm() { return true; }
  // With a timeout, the response or a timed-out packet arrives later. Where a send can be slow, it
  // delays only MADs of the same `sender`, and a failure may be reported later, as a packet with
  // `unsent_by`.
  virtual bool post(const WireAddress& address, const Mad& mad, Milliseconds timeout,
                    uint32_t sender) = 0;
  // Sets the methods of the class to receive. Returns false if the host has registered one of them.
  virtual bool claim(const Registration& registration) = 0;

  // Readable while an event is pending. The first is pending at once, and has the port's current
  // state.
  virtual int get_event_fd() const = 0;
  virtual std::optional<PortEvent> pop_event() = 0;

  // Null while the steering module is unavailable. A change of this, or of its generation, causes
  // an event. The object lives as long as the wire.
  virtual CmSteering* get_cm_steering() { return nullptr; }
  // Why the module is loaded but unavailable, or has refused a command. Usually empty.
  virtual std::string get_steering_error() const { return {}; }

  // Why this wire has no adapter. Empty if it has one.
  virtual std::string get_placeholder_reason() const { return {}; }
};

// Throws an exception with a message for the operator.
std::unique_ptr<Wire> open_umad_wire(const HostPort& port);

}  // namespace madtun
