#include "daemon/port/descriptor_budget.hpp"

#include <gtest/gtest.h>

#include "config/config.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun {
namespace {

TEST(DescriptorBudgetTest, ReserveHasTheIpoibQpOfEachPortAndPartition) {
  Config config;
  const std::pair<const char*, uint16_t> placements[] = {
      {"first", 0x8010}, {"first", 0x0010}, {"first", 0x8020}, {"second", 0x8010}};
  for (const auto& [port, pkey] : placements) {
    VfConfig& vf = config.vfs.emplace_back();
    vf.port = port;
    vf.policy.pkeys = {Pkey(pkey)};
  }
  const size_t reserve_without_addresses = DescriptorBudget::compute_reserve(config);
  for (uint32_t address = 0xc000'0201; VfConfig& vf : config.vfs)
    vf.policy.addresses = {make_ipv4_gid(address++)};
  // Three QPs with three descriptors each, and two threads with two.
  EXPECT_EQ(DescriptorBudget::compute_reserve(config) - reserve_without_addresses, 13);
}

}  // namespace
}  // namespace madtun
