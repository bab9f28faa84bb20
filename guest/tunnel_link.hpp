// The Link to madtund. It reconnects when its tunnel closes.
//
// While the service is unreachable, the link retries the connection and reports the port as down.
// It stores the program's registrations, claims, groups and most recent sends, and repeats them on
// the new tunnel. It does not attach to another VF that has since been given the same socket path.
#pragma once

#include <deque>

#include "guest/link.hpp"
#include "tunnel/guest_end.hpp"

namespace madtun {

enum class ConnectMode : uint8_t { immediate, deferred, background };
enum class PortUpdate : uint8_t { none, same_tunnel, new_tunnel };

class TunnelLink : public Link {
 public:
  // With ConnectMode::immediate, it connects in the constructor, and throws if the service is
  // unreachable. The other modes connect in poll(). ConnectMode::deferred is for the agent of a VM,
  // whose link also follows a migration. A process that runs a CM passes its id as `process`, and
  // may then claim service IDs. `on_notice` receives the reasons for refusals and for the end of a
  // tunnel.
  TunnelLink(std::string socket_path, TransportKind transport,
             ConnectMode mode = ConnectMode::immediate, CmProcessId process = {},
             NoticeHandler on_notice = {});

  // Takes effect with the next tunnel.
  void set_notice_handler(NoticeHandler on_notice) { on_notice_ = std::move(on_notice); }

  bool is_connected() const { return state_ == State::connected; }
  const Port& get_port() const { return is_connected() ? end_->get_port() : last_port_; }
  // Returns whether port data has arrived since the previous call.
  PortUpdate pop_port_update();

  ClaimResult claim(const ServiceClaim& claim);
  void release(const ServiceClaim& claim);

  // A reply follows each join, and each reconnection until leave_group().
  void join_group(const Gid& group);
  void leave_group(const Gid& group);
  std::vector<JoinReply> pop_join_replies();

  // Unlike a join, the request is not repeated on a new tunnel.
  void resolve_address(const Gid& address);
  std::vector<AddressResolution> pop_address_resolutions();

  Adapter get_adapter() override;
  bool listen(const Registration& registration) override;
  void stop_listening(const Registration& registration) override;
  int send(const GuestPacket& packet) override;
  bool has_unsent() override { return is_connected() && end_->get_endpoint().has_unsent_data(); }
  int get_umad_status(const MadHeader& response) const override;
  int get_fd() const override { return fds_.get_fd(); }
  void poll(Receiver& receiver, bool was_woken) override;
  Duration get_polling_time() const override { return polling_time_; }
  bool arm() override;
  Time get_next_deadline() const override;

 private:
  enum class State : uint8_t { disconnected, connecting, connected };

  struct DeferredSend {
    Time expiry;
    GuestPacket packet;
  };

  void connect();
  bool is_same_vf(const VfInstance& instance) const;
  void complete_reconnection();
  void restore_session();
  void disconnect();
  void retry_refused();
  // Calls `body`, and disconnects if it throws std::runtime_error.
  template <class Body>
  void run_or_disconnect(Body body);

  std::string socket_path_;
  TransportKind transport_;
  bool is_in_vm_;
  CmProcessId process_;
  NoticeHandler on_notice_;
  Duration polling_time_;
  EpollSet fds_;
  std::optional<GuestEnd> end_;  // Empty while disconnected.
  State state_ = State::disconnected;
  Time next_retry_time_;        // When to reconnect, or to retry refused registrations.
  bool is_new_tunnel_ = false;  // For pop_port_update().
  Port last_port_;
  VfInstance last_instance_{};
  std::vector<Registration> registrations_;
  std::vector<ServiceClaim> claims_;
  std::vector<Gid> groups_;
  std::deque<DeferredSend> deferred_sends_;  // Sent while disconnected.
};

// Connects to the VF at `path`. The link prints notices if diagnostics are enabled.
std::unique_ptr<TunnelLink> open_vf_link(const std::string& path, CmProcessId process = {},
                                         ConnectMode mode = ConnectMode::immediate);

}  // namespace madtun
