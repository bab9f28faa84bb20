#include "sqp/interfaces.hpp"

#include <gtest/gtest.h>

namespace madtun {
namespace {

class InterfaceStack : public testing::Test {
 protected:
  uint32_t add_interface(std::vector<uint32_t> lower_indexes = {},
                         std::optional<VlanLink> vlan = {}) {
    const auto index = static_cast<uint32_t>(interfaces_.size() + 1);
    interfaces_[index] = {.name = "if" + std::to_string(index),
                          .vlan = vlan,
                          .lower_indexes = std::move(lower_indexes)};
    return index;
  }
  uint32_t add_vlan(uint32_t parent, uint16_t id) {
    return add_interface({parent}, VlanLink{Vlan(id)});
  }
  // Returns -1 if the VLAN is unknown.
  int find_vlan_id(uint32_t index) const {
    const auto vlan = find_vlan(interfaces_, index, port_);
    return vlan ? vlan->id.value() : -1;
  }

  Interfaces interfaces_;
  uint32_t port_ = add_interface(), other_port_ = add_interface();
};

TEST_F(InterfaceStack, VlanIsThatOfInterfaceOrOfItsParent) {
  const uint32_t bond = add_interface({port_, other_port_}), vlan = add_vlan(bond, 100);
  EXPECT_EQ(find_vlan_id(port_), 0);
  EXPECT_EQ(find_vlan_id(add_interface({bond})), 0);
  EXPECT_EQ(find_vlan_id(vlan), 100);
  EXPECT_EQ(find_vlan_id(add_interface({vlan})), 100);
  EXPECT_EQ(find_vlan_id(add_interface({add_vlan(port_, 7), add_vlan(other_port_, 7)})), 7);
}

TEST_F(InterfaceStack, VlanIsUnknownIfAdapterAndStackCouldDiffer) {
  const uint32_t vlan = add_vlan(port_, 100);
  EXPECT_EQ(find_vlan_id(add_vlan(vlan, 100)), -1);
  EXPECT_EQ(find_vlan_id(add_interface({add_interface({vlan})})), -1);
  EXPECT_EQ(find_vlan_id(add_interface({port_}, VlanLink{Vlan(5), false})), -1);
  EXPECT_EQ(find_vlan_id(add_interface({vlan, add_vlan(port_, 200)})), -1);
  EXPECT_EQ(find_vlan_id(add_interface({vlan, other_port_})), -1);
  EXPECT_EQ(find_vlan_id(add_interface({port_, add_vlan(other_port_, 200)})), -1);
}

TEST_F(InterfaceStack, InterfaceWithoutLocalPathIsNotAbovePort) {
  constexpr uint32_t kForeignParent = 0;
  EXPECT_TRUE(is_above_port(interfaces_, add_vlan(port_, 100), port_));
  EXPECT_FALSE(is_above_port(interfaces_, add_vlan(other_port_, 100), port_));
  EXPECT_FALSE(is_above_port(interfaces_, add_interface({kForeignParent}), port_));
  EXPECT_FALSE(is_above_port(interfaces_, 99, port_));
  const uint32_t cycle = add_interface();
  interfaces_[cycle].lower_indexes = {cycle};
  EXPECT_FALSE(is_above_port(interfaces_, cycle, port_));
}

TEST(Interface, HasDefaultGidOfItsMacAddress) {
  const Interface interface{.mac = {0x02, 0, 0, 0xa, 0xb, 0xc}};
  EXPECT_TRUE(interface.has_gid(Gid::make(kDefaultSubnetPrefix, Guid(0x0000'00ff'fe0a'0b0c))));
  EXPECT_FALSE(interface.has_gid(Gid::make(kDefaultSubnetPrefix, Guid(0x0000'00ff'fe0a'0b0d))));
  EXPECT_FALSE(interface.has_gid(Gid::make(1, Guid(0x0000'00ff'fe0a'0b0c))));
}

}  // namespace
}  // namespace madtun
