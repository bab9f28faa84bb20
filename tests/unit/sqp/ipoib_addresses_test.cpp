#include "sqp/ipoib_addresses.hpp"

#include <gtest/gtest.h>
#include <net/if_arp.h>
#include <netinet/in.h>
#include <netpacket/packet.h>

#include <cstring>
#include <deque>

#include "mad/rdma_cm.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

// A list in the format of getifaddrs().
class IpoibAddressesTest : public testing::Test {
 protected:
  void add_link(const char* name, const char* gid, const char* broadcast_mgid) {
    Entry& entry = add_entry(name);
    write_link_address(entry.address, gid);
    write_link_address(entry.broadcast_address, broadcast_mgid);
  }
  void add_ipv4_address(const char* name, uint32_t address) {
    const sockaddr_in socket_address{AF_INET, 0, {htonl(address)}};
    std::memcpy(&add_entry(name).address, &socket_address, sizeof socket_address);
  }

  ifaddrs* first_ = nullptr;

 private:
  struct Entry {
    ifaddrs interface{};
    std::string name;
    sockaddr_storage address{}, broadcast_address{};
  };

  static void write_link_address(sockaddr_storage& storage, const char* text) {
    const sockaddr_ll link{
        .sll_family = AF_PACKET, .sll_hatype = ARPHRD_INFINIBAND, .sll_halen = 20};
    const Gid gid = parse_gid(text).value();
    std::memcpy(&storage, &link, sizeof link);
    std::memcpy(reinterpret_cast<uint8_t*>(&storage) + offsetof(sockaddr_ll, sll_addr) + 4, &gid,
                sizeof gid);
  }
  Entry& add_entry(const char* name) {
    Entry& entry = entries_.emplace_back();
    entry.name = name;
    entry.interface.ifa_name = entry.name.data();
    entry.interface.ifa_addr = reinterpret_cast<sockaddr*>(&entry.address);
    entry.interface.ifa_broadaddr = reinterpret_cast<sockaddr*>(&entry.broadcast_address);
    entry.interface.ifa_next = std::exchange(first_, &entry.interface);
    return entry;
  }

  std::deque<Entry> entries_;
};

TEST_F(IpoibAddressesTest, AddressHasThePartitionOfItsInterfaceAndOtherPortsAreOmitted) {
  add_link("ib0", "fe80::201", "ff12:401b:ffff::ffff:ffff");
  add_link("ib0.8010", "fe80::201", "ff12:401b:8010::ffff:ffff");
  add_link("ib1", "fe80::202", "ff12:401b:8010::ffff:ffff");
  add_ipv4_address("ib0", 0xc000'0201);
  add_ipv4_address("ib0.8010:1", 0xc000'0202);
  add_ipv4_address("ib1", 0xc000'0203);
  add_ipv4_address("eth0", 0xc000'0204);
  const std::vector expected{std::pair(Pkey(0x8010).partition(), make_ipv4_gid(0xc000'0202)),
                             std::pair(kDefaultPartition, make_ipv4_gid(0xc000'0201))};
  EXPECT_EQ(find_ipoib_addresses(first_, Guid(0x201)), expected);
}

}  // namespace
}  // namespace madtun
