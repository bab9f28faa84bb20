#include "demux/ipoib/neighbor_message.hpp"

#include <gtest/gtest.h>

#include "mad/text.hpp"
#include "tests/unit/demux/ipoib_host.hpp"

namespace madtun {
namespace {

constexpr LinkAddress kSenderLink{0x48, make_alias_gid(kBlueGuid)};

NeighborMessage make_ipv6_solicitation() {
  return {NeighborMessage::Type::solicitation, parse_address("fd00::1"), kSenderLink,
          parse_address("fd00::12:3456")};
}

TEST(NeighborMessage, ArpRequestHasTheLayoutOfRfc4391) {
  const NeighborMessage message{NeighborMessage::Type::solicitation, parse_address("192.0.2.1"),
                                kSenderLink, parse_address("192.0.2.2")};
  EXPECT_EQ(encode_neighbor_message(message),
            parse_hex("0806 0000  0020 0800 14 04 0001"
                      "00000048 fe80000000000000 00000000000000b1  c0000201"
                      "00000000 0000000000000000 0000000000000000  c0000202"));
}

TEST(NeighborMessage, Ipv6SolicitationHasTheLayoutOfRfc4391) {
  EXPECT_EQ(encode_neighbor_message(make_ipv6_solicitation()),
            parse_hex("86dd 0000  60000000 0030 3a ff"
                      "fd00000000000000 0000000000000001  ff02000000000000 00000001ff123456"
                      "87 00 1740 00000000  fd00000000000000 0000000000123456"
                      "01 03 0000  00000048 fe80000000000000 00000000000000b1"));
}

TEST(NeighborMessage, ParsingReversesEncoding) {
  using enum NeighborMessage::Type;
  for (const char* prefix : {"192.0.2.", "fd00::"}) {
    const Gid sender = parse_address(prefix + std::string("1"));
    const Gid target = parse_address(prefix + std::string("2"));
    for (const NeighborMessage& message :
         {NeighborMessage{solicitation, sender, kSenderLink, target},
          NeighborMessage{response, sender, kSenderLink, target},
          NeighborMessage{announcement, sender, kSenderLink}}) {
      EXPECT_EQ(parse_neighbor_message(encode_neighbor_message(message)), message);
    }
  }
}

TEST(NeighborMessage, EveryTruncationIsRejected) {
  const NeighborMessage arp{NeighborMessage::Type::announcement, parse_address("192.0.2.1")};
  for (const NeighborMessage& message : {arp, make_ipv6_solicitation()}) {
    const std::vector<uint8_t> datagram = encode_neighbor_message(message);
    for (size_t size = 0; size < datagram.size(); ++size)
      EXPECT_FALSE(parse_neighbor_message(Bytes(datagram).first(size))) << size;
  }
}

TEST(NeighborMessage, ChangeOfAnyCheckedIpv6ByteIsRejected) {
  constexpr size_t kPayloadLengthOffset = 8;
  const std::vector<uint8_t> datagram = encode_neighbor_message(make_ipv6_solicitation());
  for (size_t offset = kPayloadLengthOffset; offset < datagram.size(); ++offset) {
    std::vector<uint8_t> changed = datagram;
    changed[offset] ^= 1;
    EXPECT_FALSE(parse_neighbor_message(changed)) << offset;
  }
}

TEST(NeighborMessage, MgidsEncodeThePartitionAndTheLow24BitsOfAnAddress) {
  EXPECT_EQ(to_string(make_broadcast_mgid(Partition(0x10))), "ff12:401b:8010::ffff:ffff");
  const Gid mgid = make_solicited_node_mgid(Partition(0x10), parse_address("fd00::ab12:3456"));
  EXPECT_EQ(to_string(mgid), "ff12:601b:8010::1:ff12:3456");
  EXPECT_EQ(get_mgid_partition(mgid), Partition(0x10));
}

}  // namespace
}  // namespace madtun
