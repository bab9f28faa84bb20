// The Wire of a port whose adapter is absent or unusable. Its link is always down.
#pragma once

#include <utility>

#include "os/fd.hpp"
#include "sqp/wire.hpp"

namespace madtun {

class PlaceholderWire final : public Wire {
 public:
  explicit PlaceholderWire(const HostPort& port)
      : event_(PortEvent{.port = {{.link_layer = port.link_layer}}}), reason_(port.error_message) {}

  int get_fd() const override { return idle_packet_event_.get_fd(); }
  size_t poll(std::span<WirePacket> /*packets*/) override { return 0; }
  bool post(const WireAddress& /*address*/, const Mad& /*mad*/, Milliseconds /*timeout*/,
            uint32_t /*sender*/) override {
    return false;
  }
  bool claim(const Registration& /*registration*/) override { return true; }
  int get_event_fd() const override { return idle_port_event_.get_fd(); }
  std::optional<PortEvent> pop_event() override { return std::exchange(event_, std::nullopt); }
  std::string get_placeholder_reason() const override { return reason_; }

 private:
  std::optional<PortEvent> event_;
  std::string reason_;
  EventFd idle_packet_event_, idle_port_event_;
};

}  // namespace madtun
