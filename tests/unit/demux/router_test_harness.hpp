// A router with a fake wire and a simulated clock.
//
// The wire times requests out like the kernel. A fake SA, which manages alias GUIDs like OpenSM,
// responds to the router's internal requests. Guests' MADs are appended to `wire` for the test.
#pragma once

#include <functional>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "demux/router.hpp"
#include "mad/sa_records.hpp"

namespace madtun {

inline constexpr Lid kSmLid{1}, kLocalLid{2}, kPeerLid{4};
inline constexpr Guid kPortGuid{0x201}, kPeerGuid{0x401}, kBlueGuid{0xb1}, kRedGuid{0xb2};
inline constexpr Pkey kDefault{0x7fff}, kBlue{0x8010}, kRed{0x8020};
inline constexpr uint8_t kVendorClass = 0x32;
inline constexpr Reason kDeferred = Reason::count;

constexpr Gid make_alias_gid(Guid guid) { return Gid::make(kDefaultSubnetPrefix, guid); }

// The port's P_Key table is kDefault, kBlue, kRed.
Port make_test_port();
VfPolicy make_vf_policy(const std::string& name, Guid guid, std::vector<Pkey> pkeys);
Mad make_vendor_mad(uint8_t method, uint64_t tid);
GuestAddress make_lid_address(Lid lid, uint16_t pkey_index = 0);
inline const GuestAddress kToPeer = make_lid_address(kPeerLid);
GuestAddress make_gid_address(Lid lid, const Gid& gid, uint16_t pkey_index = 0);

class RouterTestHarness : RouterDelegate {
 public:
  struct Guest {
    VfId vf;
    AttachmentId attachment;
  };
  struct SentMad {
    WireAddress address;
    Mad mad;
    Milliseconds timeout;
  };
  struct Outcome {
    std::string vf;
    Action action;
    Reason reason;
    Direction direction;
  };

  explicit RouterTestHarness(const std::vector<VfPolicy>& vfs, const Port& port = make_test_port());
  // Replaces the router with a new one on the same fabric, restored from the stored records.
  void restart(const std::vector<VfPolicy>& vfs);
  void restart(const std::vector<VfPolicy>& vfs, const PersistentState& state);
  // Whether the incrementally stored records equal the router's full saved state.
  bool is_stored_state_current() const;
  void configure(const std::vector<VfPolicy>& vfs);
  void set_port(const Port& port);
  void advance_clock(Duration duration);
  void close_wire() {
    outstanding_requests_.clear();
    router_->on_wire_changed(true, now);
  }

  Router& get_router() { return *router_; }
  const Vf& get_vf(const std::string& name) const { return *router_->get_vfs().find(name); }
  Guest attach(const std::string& name);
  Reason listen(Guest guest, const Mad& example);

  // These return the reason of the last resulting verdict, or kDeferred if the verdict is deferred.
  Reason send(Guest guest, const GuestAddress& to, const Mad& mad, Milliseconds timeout = 1s);
  Reason inject_from_wire(const WireAddress& from, const Mad& mad);
  // Injects `mad` from the peer. It has a GRH if `alias`, the destination GUID, is not zero.
  Reason inject_with_pkey(Pkey pkey, const Mad& mad, Guid alias = {});
  Reason respond_to(const SentMad& request);

  // These two remove and return the MADs that were sent to the wire or delivered to `guest`.
  std::vector<SentMad> pop_sent_mads() { return std::exchange(wire, {}); }
  std::vector<GuestPacket> pop_delivered_mads(Guest guest) {
    return std::exchange(inboxes_[guest.attachment], {});
  }

  Time now{1h};
  std::vector<SentMad> wire;
  std::vector<Outcome> outcomes;  // Excludes the router's internal traffic.
  std::map<AgentKey, Methods> registered_methods;
  std::set<AgentKey> host_agents;
  CmSteering* cm_steering = nullptr;
  IpoibDelegate* ipoib_delegate = nullptr;  // It takes effect at restart().
  PortPolicy port_policy;
  bool is_wire_up = true;
  bool is_disk_writable = true;

  bool is_sm_responding = true;
  std::function<bool(const Mad&)> should_sa_ignore;
  bool sm_allows_aliases = true;
  std::vector<Guid> sa_guids = std::vector<Guid>(16);
  std::set<Guid> remote_guids;
  std::vector<Mad> internal_requests;
  // Handles internal requests other than for GUIDs, PortInfo and the alias check. If it returns
  // false, the response is empty and has Status::ok, except for a query for an unknown GUID's
  // owner.
  std::function<bool(Mad&)> sa_request_handler;

 private:
  bool send_to_wire(const WireAddress& address, const Mad& mad, Milliseconds timeout,
                    VfId sender) override;
  Reason send_to_guest(AttachmentId attachment, const GuestAddress& address,
                       const Mad& mad) override;
  bool register_methods(const Registration& registration) override;
  CmSteering* get_cm_steering() override { return cm_steering; }
  IpoibDelegate* get_ipoib_delegate() override { return ipoib_delegate; }
  uint32_t generate_random() override { return static_cast<uint32_t>(random_()); }
  void record_event(const Event& event) override;
  void on_vf_changed(const Vf& /*vf*/) override {}
  uint64_t store_record(const StoredRecord& record) override;
  void erase_record(const StoredRecord& record) override;

  bool handle_sa_request(Mad& mad);
  void handle_guid_info_request(Mad& mad);
  void process_pending_events();
  Reason get_last_reason_since(size_t previous_count) const {
    return outcomes.size() > previous_count ? outcomes.back().reason : kDeferred;
  }

  std::optional<Router> router_;
  std::mt19937 random_{1};
  std::set<StoredRecord> stored_records_;
  uint64_t last_serial_ = 0, confirmed_serial_ = 0;
  std::map<uint32_t, StoredRecord> stored_connections_;  // Keyed by wire ID.
  std::set<PersistentState::Alias> aliases_on_disk_;
  uint64_t last_attachment_ = 0;
  uint64_t last_assigned_guid_ = 0x1405'0000;
  std::map<AttachmentId, std::vector<GuestPacket>> inboxes_;
  std::deque<SentMad> sa_queue_;
  std::map<uint32_t, std::pair<Time, Mad>> outstanding_requests_;
};

}  // namespace madtun
