// The devices that a node publishes, for port configurations that the lab cannot simulate.
#include "integrations/kubernetes/devices.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace madtun {
namespace {

using testing::ElementsAre;

PortStatus make_active_port(const std::string& name, uint64_t guid, size_t slot_count,
                            size_t used_slot_count) {
  return {.name = name,
          .link_layer = "infiniband",
          .state = "active",
          .guid = Guid(guid),
          .guid_slots = slot_count,
          .guid_slots_used = used_slot_count};
}

std::vector<std::string> get_device_names(const ServiceStatus& status,
                                          const AllocatedDevices& allocated_devices = {}) {
  std::vector<std::string> names;
  for (const Json& device : list_offered_devices(status, allocated_devices, 1))
    names.push_back(device["name"]);
  return names;
}

TEST(DevicesTest, ActiveInfinibandPortsPublishFreeSlotsAndSharedDevices) {
  ServiceStatus status{{make_active_port("a", 1, 3, 1), make_active_port("b", 2, 8, 8),
                        make_active_port("down", 3, 8, 1), make_active_port("roce", 4, 0, 0)}};
  status.ports[2].state = "down";
  status.ports[3].link_layer = "ethernet";
  EXPECT_THAT(get_device_names(status),
              ElementsAre("alias-0000000000000001-0", "alias-0000000000000001-1",
                          "shared-0000000000000001-0", "shared-0000000000000002-0"));
}

TEST(DevicesTest, AllocatedDeviceStaysPublishedWhenAnotherVfUsesASlot) {
  const ServiceStatus status{{make_active_port("a", 1, 4, 3)},
                             {{.name = "claim", .port = "a", .sa_confirmed = true},
                              {.name = "vm", .port = "a", .sa_confirmed = true}}};
  EXPECT_THAT(get_device_names(status, {{"claim", "alias-0000000000000001-2"}}),
              ElementsAre("alias-0000000000000001-0", "alias-0000000000000001-2",
                          "shared-0000000000000001-0"));
}

TEST(DevicesTest, PortsAlternate) {
  EXPECT_THAT(get_device_names({{make_active_port("a", 1, 3, 1), make_active_port("b", 2, 3, 1)}}),
              ElementsAre("alias-0000000000000001-0", "alias-0000000000000002-0",
                          "alias-0000000000000001-1", "alias-0000000000000002-1",
                          "shared-0000000000000001-0", "shared-0000000000000002-0"));
}

TEST(DevicesTest, PcieRootIsFirstComponentOfDevicePath) {
  EXPECT_EQ(parse_pcie_root("../../../devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0"), "pci0000:3a");
  // A VMD controller adds a second root below the first.
  EXPECT_EQ(parse_pcie_root("../../../devices/pci0000:00/0000:00:0e.0/pci10000:e0/10000:e0:06.0"),
            "pci0000:00");
  EXPECT_EQ(parse_pcie_root("../../../devices/platform/pcie/pci0000:00/0000:00:01.0"),
            std::nullopt);
  EXPECT_EQ(parse_pcie_root(""), std::nullopt);
}

TEST(DevicesTest, DeviceNameParsesToPortGuidAndKind) {
  EXPECT_EQ(parse_device_name("alias-0002c90300000201-3"),
            (DeviceKind{false, Guid(0x0002c90300000201)}));
  EXPECT_EQ(parse_device_name("shared-0000000000000001-0"), (DeviceKind{true, Guid(1)}));
  for (const char* name : {"", "alias", "alias-1-0", "gpu-0000000000000001-0"}) {
    EXPECT_THROW(parse_device_name(name), std::runtime_error) << name;
  }
}

}  // namespace
}  // namespace madtun
