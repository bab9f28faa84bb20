// A router with five VFs, checked for any violation of isolation or of its accounting.
//
// To identify a MAD's origin independently of the router, it marks fields that the router forwards
// without reading: a guest's MAD has its VF's number, and an inbound MAD has a serial number as its
// flow label.
//
// Each guest MAD and each inbound MAD must receive exactly one verdict, possibly deferred. The
// router's other events do not count as that verdict: its internal traffic, a timeout, a VF's copy
// of a Report, the reception of a loopback MAD, and the failure to send a queued MAD.
#pragma once

#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun::fuzz {

class FuzzEnvironment : public RouterTestHarness {
 public:
  // Two tenants, a trusted VF with tight limits, and two that share the port's GUID.
  static constexpr size_t kVfCount = 5;
  static constexpr Guid kGuids[kVfCount] = {kBlueGuid, kRedGuid, Guid(0xb3), kPortGuid, kPortGuid};

  // The second VF and the shared ones have their IP address, in the partition of their first P_Key.
  static constexpr Gid get_address(size_t index) {
    return make_ipv4_gid(static_cast<uint32_t>(0xc000'0201 + index));
  }

  FuzzEnvironment();

  void send_from_guest(size_t index, const GuestAddress& to, Mad mad, Milliseconds timeout = 1s);
  void receive_from_wire(WireAddress from, Mad mad);
  void replace_process(size_t index);
  // If `pkeys` is empty, the VF is removed.
  void set_pkeys(size_t index, std::vector<Pkey> pkeys);
  void kill_and_restart();
  // Adds a sixth VF, which has a PCI function and no guest, or removes it if it exists.
  void toggle_function_vf();
  // Applies the next SA key, which is zero every third time.
  void change_key();
  void start_reach_check(size_t index, Lid lid, const Gid& gid);

  // Checks the MADs sent and delivered since the last call, and appends them to `sent_mads` and
  // `delivered_mads`.
  void check_traffic();
  // Advances the clock past every timeout, and checks that no verdict is missing and nothing leaks.
  void check_final_state();

  // How many more of the router's own requests the SA serves. The Tasks that send the following
  // ones stay suspended, and those requests are appended to `withheld_requests`.
  size_t response_budget = SIZE_MAX;
  std::vector<Mad> withheld_requests;
  std::vector<SentMad> sent_mads;
  std::vector<std::pair<size_t, GuestPacket>> delivered_mads;

 private:
  struct GuestProcess {
    Guest guest{};
    std::set<Tid> tids;
  };
  struct InboundMad {
    Pkey pkey;
    Guid destination;  // Zero if it has no GRH.
    int pending_verdict_count = 1;
  };

  void record_event(const Event& event) override;
  bool has_vf(size_t index) const { return !policies_[index].pkeys.empty(); }
  bool is_member(size_t index, Pkey pkey) const;
  // `address` selects the source or the destination in the RDMA-CM header.
  void check_request_address(size_t index, const Mad& mad,
                             Gid (RdmaCmHeader::*address)() const) const;
  std::vector<VfPolicy> get_active_policies() const;
  void start_process(size_t index);
  void set_function();
  InboundMad* find_inbound_mad(const Peer& peer);
  void check_sent(const SentMad& packet) const;
  void check_delivered(size_t index, const GuestPacket& packet);

  std::vector<VfPolicy> policies_;
  bool has_function_vf_ = false;
  size_t running_reach_count_ = 0;
  std::array<GuestProcess, kVfCount> processes_;
  std::vector<InboundMad> inbound_mads_;
  std::map<Tid, int> pending_guest_verdicts_;
  std::map<VfId, uint64_t> verdict_counts_;
};

}  // namespace madtun::fuzz
