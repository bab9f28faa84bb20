// A router whose IPoIB QPs are fake, and whose SA keeps the port's JoinState in each group as
// OpenSM does.
#pragma once

#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {

Gid parse_address(const std::string& text);
// A zero `guid` gives a VF that shares the port's GUID.
VfPolicy make_address_policy(const std::string& name, Guid guid, Pkey pkey,
                             const std::vector<std::string>& addresses);

class IpoibHost : IpoibDelegate {
 public:
  static constexpr uint32_t kBroadcastQkey = 0xb1b, kPeerQpn = 0x77;
  static constexpr uint8_t kBroadcastSl = 3;
  static constexpr LinkAddress kPeerLinkAddress{kPeerQpn, make_alias_gid(kPeerGuid)};

  struct Qp {
    IpoibQpConfig config;
    uint32_t number = 0;
    bool is_reported = false;
  };

  IpoibHost();

  // Also reports the results of the QPs' configurations, and calls `on_packet` for each sent
  // packet.
  void advance_clock(Duration duration);
  // Configures `vfs`, and advances the clock until their addresses are no longer tentative.
  void start_vfs(const std::vector<VfPolicy>& vfs);
  void receive(Pkey pkey, const NeighborMessage& message, Lid source_lid = kPeerLid);
  std::optional<AddressResolution> resolve(RouterTestHarness::Guest guest, const Gid& address);
  std::vector<NeighborPacket> pop_packets() { return std::exchange(sent_packets, {}); }
  InactiveReason get_state(const std::string& vf) const {
    return harness.get_vf(vf).inactive_reason;
  }

  std::map<Partition, Qp> qps;
  std::string qp_error;  // If it is not empty, no QP can be created.
  std::vector<NeighborPacket> sent_packets;
  std::function<void(const NeighborPacket&)> on_packet;
  std::vector<std::pair<AttachmentId, AddressResolution>> resolutions;

  std::set<Partition> ipoib_partitions{kBlue.partition(), kRed.partition()};
  std::map<Gid, uint8_t> join_states;
  size_t join_count = 0;
  uint16_t first_mlid = 0xc000;
  RouterTestHarness harness{{}};

 private:
  void configure_qp(Partition partition, const IpoibQpConfig& config) override;
  void close_qp(Partition partition) override { qps.erase(partition); }
  void send_packet(const NeighborPacket& packet) override;
  void send_resolution(AttachmentId attachment, const AddressResolution& resolution) override {
    resolutions.emplace_back(attachment, resolution);
  }
  bool handle_member_request(Mad& mad);

  uint32_t last_qpn_ = 0x100;
  std::vector<NeighborPacket> unhandled_packets_;
};

}  // namespace madtun
