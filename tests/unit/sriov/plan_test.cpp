#include "sriov/plan.hpp"

#include <gtest/gtest.h>

#include <set>

#include "tests/unit/sriov/functions.hpp"

namespace madtun {
namespace {

std::string join_steps(const FunctionSteps& steps) {
  std::string text;
  for (const FunctionStep& step : steps) text += (text.empty() ? "" : ", ") + to_string(step);
  return text;
}

TEST(PciAddress, ParsesLspciFormat) {
  EXPECT_EQ(parse_pci_address("0000:03:00.2"), "0000:03:00.2");
  EXPECT_EQ(parse_pci_address("AF:1F.7"), "0000:af:1f.7");
  EXPECT_EQ(parse_pci_address("10000:01:00.1"), "10000:01:00.1");
  for (const char* bad : {"", "03:00", "3:0.2", "03:20.0", "03:00.8", "03:00.2/..", "../03:00.2",
                          "0000:03:00.2\n", "-1:00.2", "0x00:03:00.2", "00000:03:00.2"}) {
    EXPECT_EQ(parse_pci_address(bad), std::nullopt) << bad;
  }
}

TEST(FunctionPlan, NewGuidIsSetWithLinkDisabledThenDriverIsRebound) {
  FunctionState function = make_infiniband_function(Guid(1));
  EXPECT_EQ(join_steps(plan_configuration(function, {Guid(1)})), "");
  EXPECT_EQ(
      join_steps(plan_configuration(function, {Guid(2)})),
      "disable the link, set GUID 0x0000000000000002, enable the link, bind the driver again");
  function.port_guid = Guid(2);
  EXPECT_EQ(plan_configuration(function, {Guid(1)}).size(), 4);
}

TEST(FunctionPlan, UnchangedSettingsProduceNoSteps) {
  FunctionState function = make_infiniband_function(Guid(1));
  function.is_link_disabled = true;
  EXPECT_EQ(join_steps(plan_configuration(function, {Guid(1)})), "enable the link");
  function = make_infiniband_function(Guid(1));
  function.driver_guid = Guid();
  EXPECT_EQ(join_steps(plan_configuration(function, {Guid(1)})), "bind the driver again");
}

TEST(FunctionPlan, VfioFunctionIsNotReboundAndKeepsGuidWhileInUse) {
  FunctionState function = make_passed_through(make_infiniband_function(Guid(1)));
  EXPECT_EQ(find_configuration_error(function, {Guid(1)}), std::nullopt);
  EXPECT_EQ(find_configuration_error(function, {Guid(2)}).value().cause,
            "0000:03:00.2 is in use, so it cannot take the GUID 0x0000000000000002");
  function.is_in_use = false;
  EXPECT_EQ(find_configuration_error(function, {Guid(2)}), std::nullopt);
  EXPECT_EQ(join_steps(plan_configuration(function, {Guid(2)})),
            "disable the link, set GUID 0x0000000000000002, enable the link");
}

TEST(FunctionPlan, AnInfinibandFunctionNeedsAGuidAndHasNoVlan) {
  EXPECT_TRUE(find_configuration_error(make_infiniband_function(Guid(1)), {}));
  EXPECT_TRUE(find_configuration_error(make_infiniband_function(Guid(1)), {Guid(1), Vlan(100)}));
}

TEST(FunctionPlan, EthernetLinkIsEnabledAfterVlanAndSpoofChecking) {
  FunctionState function = make_passed_through(make_ethernet_function(Vlan(7)));
  EXPECT_EQ(find_configuration_error(function, {Guid(2), Vlan(100)}), std::nullopt);
  EXPECT_EQ(join_steps(plan_configuration(function, {Guid(2), Vlan(7)})), "");
  EXPECT_EQ(join_steps(plan_configuration(function, {})), "clear the VLAN");
  function.checks_spoofing = false;
  function.is_link_disabled = true;
  EXPECT_EQ(join_steps(plan_configuration(function, {.vlan = Vlan(100)})),
            "set VLAN 100, turn on spoof checking, enable the link");
}

TEST(FunctionPlan, MissingMacIsSetBeforeSpoofCheckingThenDriverIsRebound) {
  FunctionState function = make_ethernet_function(Vlan());
  function.physical_mac = {0x0c, 0x42, 0xa1, 0, 0, 1};
  function.index = 3;
  function.mac = {};
  function.checks_spoofing = false;
  function.has_host_driver = true;
  // Guests store this address, so it must never change.
  EXPECT_EQ(join_steps(plan_configuration(function, {.vf_name = "web"})),
            "set MAC address 2a:dc:d8:7e:83:03, turn on spoof checking, bind the driver again");
  EXPECT_EQ(
      find_configuration_error(make_passed_through(function), {.vf_name = "web"}).value().cause,
      "0000:03:00.2 is in use, so it cannot take the MAC address 2a:dc:d8:7e:83:03");
}

TEST(FunctionMac, DerivedAddressIsUniqueAndIsReplacedForAnotherVf) {
  std::set<MacAddress> addresses;
  FunctionState function = make_ethernet_function(Vlan());
  for (uint8_t adapter = 0; adapter < 80; ++adapter) {
    function.physical_mac = {0x0c, 0x42, 0xa1, 0, 0, adapter};
    for (function.index = 0; function.index < 127; ++function.index) {
      function.mac = {};
      for (const char* name : {"blue", "red"}) {
        function.mac = select_mac(function, {.vf_name = name});
        ASSERT_EQ(function.mac[0] & 3, 2) << "expected a locally administered unicast address";
        ASSERT_EQ(select_mac(function, {.vf_name = name}), function.mac);
        ASSERT_TRUE(addresses.insert(function.mac).second) << format_mac(function.mac);
      }
    }
  }
}

TEST(FunctionPlan, ResetOfFunctionInUseOnlyDisablesLink) {
  const FunctionState infiniband = make_infiniband_function(Guid(1));
  const FunctionState ethernet = make_ethernet_function(Vlan(7));
  EXPECT_EQ(join_steps(plan_reset(infiniband)), "disable the link, clear the GUID");
  EXPECT_EQ(join_steps(plan_reset(ethernet)), "disable the link, clear the VLAN");
  EXPECT_EQ(join_steps(plan_reset(make_passed_through(infiniband))), "disable the link");
  EXPECT_EQ(join_steps(plan_reset(make_passed_through(ethernet))), "disable the link");
  EXPECT_EQ(join_steps(plan_reset({.port_guid = kUnsetGuid, .is_link_disabled = true})), "");
}

}  // namespace
}  // namespace madtun
