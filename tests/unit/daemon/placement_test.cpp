// Port selection, on hosts that neither the lab nor a VM can simulate.
#include "daemon/reconcile/placement.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace madtun {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const std::string kIbVf = "[vf.ib]\n";
const std::string kRoceVf = "[vf.roce]\ngids = [\"192.0.2.1\"]\n";

// As on mlx4, a port's GUID is the node GUID plus the port number.
HostPort make_host_port(const std::string& device, int slot, LinkLayer link_layer, int number = 1) {
  const uint64_t node_guid = 0x100 * slot;
  return {{{device, number}, Guid(node_guid), "0000:0" + std::to_string(slot) + ":00.0"},
          Guid(node_guid + number),
          link_layer,
          LinkState::active};
}

class PlacementTest : public testing::Test {
 protected:
  // Returns each placement as "CONFIG_NAME PORT_NAME".
  std::vector<std::string> apply_config(const std::string& config_text) {
    Config config = parse_config(config_text, "m.toml");
    const auto list_ports = [this] {
      ++list_call_count_;
      return host_ports_;
    };
    placements_ = Placer(list_ports, stored_ports_).compute_placements(config, placements_);
    std::vector<std::string> descriptions;
    for (const Placement& placement : placements_) {
      descriptions.push_back(placement.config.name + " " + placement.port.name.to_string());
    }
    return descriptions;
  }
  std::vector<std::string> restart_with_config(const std::string& config_text) {
    placements_.clear();
    return apply_config(config_text);
  }
  std::string get_storage_key(const HostPort& port) {
    Placer placer([this] { return host_ports_; }, stored_ports_);
    const StoredPort* const stored = placer.find_stored_state(port);
    return stored != nullptr ? stored->storage_key : "";
  }

  std::vector<HostPort> host_ports_{make_host_port("mlx5_0", 1, LinkLayer::ethernet),
                                    make_host_port("mlx5_1", 2, LinkLayer::infiniband),
                                    make_host_port("mlx5_2", 3, LinkLayer::infiniband)};
  std::vector<StoredPort> stored_ports_;
  std::vector<Placement> placements_;
  int list_call_count_ = 0;
};

TEST_F(PlacementTest, SelectsTheRequiredLinkLayerInAnyLinkState) {
  for (const LinkState state : {LinkState::active, LinkState::init, LinkState::down}) {
    host_ports_[1].state = host_ports_[2].state = state;
    EXPECT_THAT(restart_with_config(kIbVf), ElementsAre("default mlx5_1/1"));
  }
  EXPECT_THAT(restart_with_config(kRoceVf), ElementsAre("default mlx5_0/1"));
}

TEST_F(PlacementTest, PrefersAnActivePortUnlessAPortInInitHasStoredRecords) {
  host_ports_[1].state = LinkState::init;
  EXPECT_THAT(restart_with_config(kIbVf), ElementsAre("default mlx5_2/1"));
  stored_ports_ = {{"mlx5_1/1", host_ports_[1], true}};
  EXPECT_THAT(restart_with_config(kIbVf), ElementsAre("default mlx5_1/1"));
  host_ports_[1].state = LinkState::down;
  EXPECT_THAT(restart_with_config(kIbVf), ElementsAre("default mlx5_2/1"));
}

TEST_F(PlacementTest, AddingOrRemovingVfsMovesNoExistingVf) {
  EXPECT_THAT(apply_config(""), ElementsAre("default mlx5_0/1"));
  EXPECT_THAT(apply_config(kIbVf), ElementsAre("default mlx5_1/1"));
  host_ports_[1].state = LinkState::down;
  EXPECT_THAT(apply_config(kRoceVf + kIbVf),
              ElementsAre("default mlx5_1/1", "default+roce mlx5_0/1"));
  EXPECT_EQ(placements_[0].config.policy.max_memory, PortPolicy().max_memory / 2);
  list_call_count_ = 0;
  EXPECT_THAT(apply_config(kRoceVf), ElementsAre("default mlx5_0/1"));
  EXPECT_EQ(list_call_count_, 0);
}

TEST_F(PlacementTest, VfUsesAnotherLinkLayerUntilAMatchingPortAppears) {
  const HostPort late_port = host_ports_[1];
  host_ports_.resize(1);
  EXPECT_THAT(apply_config(kIbVf), ElementsAre("default mlx5_0/1"));
  EXPECT_THAT(apply_config(kIbVf + kRoceVf), ElementsAre("default mlx5_0/1"));
  EXPECT_TRUE(placements_[0].is_waiting());
  host_ports_.push_back(late_port);
  EXPECT_THAT(apply_config(kIbVf + kRoceVf),
              ElementsAre("default mlx5_1/1", "default+roce mlx5_0/1"));
}

TEST_F(PlacementTest, TableWithoutDeviceSkipsNamedAndUnusablePorts) {
  EXPECT_THAT(
      apply_config("[port.any]\n[port.one]\ndevice = \"mlx5_1\"\n" + kIbVf + "port = \"any\""),
      ElementsAre("any mlx5_2/1", "one mlx5_1/1"));
  host_ports_[1].error_message = "the first fault";
  EXPECT_THAT(restart_with_config(kIbVf), ElementsAre("default mlx5_2/1"));
  host_ports_[2].error_message = "the second fault";
  restart_with_config(kIbVf);
  EXPECT_EQ(placements_.at(0).port.error_message, "the first fault");
}

TEST_F(PlacementTest, PlaceholderIsReplacedOnlyByARetry) {
  const std::vector<HostPort> late_ports = host_ports_;
  for (const std::string table : {"[port.p]\ndevice = 'mlx5_1'\n", "[port.p]\n"}) {
    host_ports_.clear();
    restart_with_config(table + kIbVf);
    host_ports_ = late_ports;
    apply_config(table + kIbVf);
    EXPECT_TRUE(placements_.at(0).is_placeholder() && placements_[0].is_waiting());
    placements_[0].should_retry = true;
    EXPECT_THAT(apply_config(table + kIbVf), ElementsAre("p mlx5_1/1"));
    EXPECT_FALSE(placements_[0].is_placeholder() || placements_[0].is_waiting());
  }
}

TEST_F(PlacementTest, AdapterThatGetsTheNameOfAnAbsentOneKeepsItsTable) {
  const std::string tables = "[port.a]\ndevice = 'mlx5_1'\n[port.b]\ndevice = 'mlx5_2'\n";
  stored_ports_ = {{"a", host_ports_[1], true}, {"b", host_ports_[2], true}};
  std::swap(host_ports_[1].name, host_ports_[2].name);
  const HostPort late_port = host_ports_[1];
  host_ports_.erase(host_ports_.begin() + 1);
  restart_with_config(tables);
  EXPECT_THAT(placements_.at(0).port.error_message, HasSubstr("the adapter is absent"));
  EXPECT_EQ(placements_.at(1).port.node_guid, stored_ports_[1].identity.node_guid);

  stored_ports_.pop_back();  // That port is now open.
  host_ports_.push_back(late_port);
  placements_[0].should_retry = true;
  EXPECT_THAT(apply_config(tables), ElementsAre("a mlx5_2/1", "b mlx5_1/1"));
}

TEST_F(PlacementTest, FindsAPortOfATwoPortAdapterByAddressOrGuid) {
  host_ports_ = {make_host_port("mlx4_0", 1, LinkLayer::infiniband),
                 make_host_port("mlx4_0", 1, LinkLayer::infiniband, 2)};
  const auto resolve_port = [&](const std::string& keys) {
    return restart_with_config("[port.p]\n" + keys).at(0);
  };
  EXPECT_EQ(resolve_port("device = '01:00.0'"), "p mlx4_0/1");
  EXPECT_EQ(resolve_port("device = '0000:01:00.0'\nnumber = 2"), "p mlx4_0/2");
  EXPECT_EQ(resolve_port("device = '0x100'\nnumber = 2"), "p mlx4_0/2");
  EXPECT_EQ(resolve_port("device = '0000:0000:0000:0102'"), "p mlx4_0/2");
  resolve_port("device = '0x101'\nnumber = 2");
  EXPECT_THAT(placements_[0].port.error_message, HasSubstr("has mlx4_0/1 at 0000:01:00.0"));
}

TEST_F(PlacementTest, StoredStateMatchesByNodeGuidThenPciAddressThenName) {
  stored_ports_ = {{"first", host_ports_[1], true}, {"second", host_ports_[2], true}};
  std::swap(host_ports_[1].name, host_ports_[2].name);
  EXPECT_EQ(get_storage_key(host_ports_[1]), "first");
  host_ports_[1].node_guid = Guid(0x900);
  EXPECT_EQ(get_storage_key(host_ports_[1]), "first");
  host_ports_[1].pci_address = "0000:09:00.0";
  EXPECT_EQ(get_storage_key(host_ports_[1]), "");
  EXPECT_EQ(get_storage_key(host_ports_[2]), "second");
  std::swap(host_ports_[1].name, host_ports_[2].name);
  EXPECT_EQ(get_storage_key(host_ports_[1]), "first");
}

TEST_F(PlacementTest, OpenPortDoesNotMatchAnotherPortWithItsName) {
  const HostPort absent_port = host_ports_[1];
  host_ports_.erase(host_ports_.begin() + 1);
  host_ports_[1].name = absent_port.name;
  EXPECT_EQ(find_open_port(absent_port, host_ports_), nullptr);
}

}  // namespace
}  // namespace madtun
