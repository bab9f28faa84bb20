#include "guest/device_names.hpp"

#include <gmock/gmock.h>

#include "guest/vf_sockets.hpp"

namespace madtun {
namespace {

using testing::ElementsAre;

Adapter make_vf(const std::string& device_name, const std::string& adapter_name = "",
                uint8_t port_number = 1) {
  Port port;
  port.device_name = device_name;
  port.adapter_name = adapter_name;
  if (!adapter_name.empty()) port.physical = {Guid(1), port_number};
  return make_vf_adapter(port);
}

// The last element is "conflict" if there is one.
std::vector<std::string> get_port_names(AdapterList adapters) {
  const bool has_conflict = !assign_device_names(adapters).empty();
  std::vector<std::string> names;
  for (const auto& adapter : adapters) {
    if (adapter) names.push_back(PortName{adapter->name, adapter->port_number}.to_string());
  }
  if (has_conflict) names.emplace_back("conflict");
  return names;
}

TEST(DeviceNamesTest, UnknownVfKeepsItsIndex) {
  EXPECT_THAT(get_port_names({std::nullopt, make_vf("madtun0")}), ElementsAre("madtun1/1"));
}

TEST(DeviceNamesTest, PortsOfOneAdapterShareItsName) {
  EXPECT_THAT(get_port_names({make_vf("madtun0", "mlx4_0", 2), make_vf("mlx4_0", "mlx4_0", 1),
                              make_vf("madtun0", "mlx4_0", 2)}),
              ElementsAre("mlx4_0/2", "mlx4_0/1", "madtun2/1"));
}

TEST(DeviceNamesTest, ConfiguredNameOverridesAdapterName) {
  EXPECT_THAT(get_port_names({make_vf("rail", "mlx5_3", 2)}), ElementsAre("rail/1"));
}

TEST(DeviceNamesTest, NameOfAnotherVfsAdapterConflicts) {
  EXPECT_THAT(get_port_names({make_vf("mlx5_1"), make_vf("madtun0", "mlx5_1")}),
              ElementsAre("madtun0/1", "mlx5_1/1", "conflict"));
}

TEST(DeviceNamesTest, AdapterNameThatLibibumadRejectsIsNotUsed) {
  EXPECT_THAT(get_port_names({make_vf("madtun0", std::string(20, 'x'))}), ElementsAre("madtun0/1"));
}

TEST(SocketListTest, PathMayContainColon) {
  const std::vector<std::string> sockets{"a:b/madtun.sock", "/run/c:d/madtun.sock"};
  EXPECT_EQ(parse_socket_list(format_socket_list(sockets)), sockets);
  EXPECT_THROW(format_socket_list({"/run/a:/madtun.sock"}), std::runtime_error);
}

}  // namespace
}  // namespace madtun
