#include <gtest/gtest.h>

#include "mad/names.hpp"
#include "mad/sa_records.hpp"
#include "mad/secrets.hpp"
#include "pkey/gid_map.hpp"
#include "pkey/pkey_map.hpp"
#include "tests/unit/vectors.hpp"

namespace madtun {
namespace {

template <class Record>
std::vector<Record> parse_records(const Mad& mad) {
  std::vector<Record> records;
  SaRecords(mad).for_each<Record>([&](const Record& record) { records.push_back(record); });
  return records;
}

TEST(Vectors, EveryResponseMatchesItsRequest) {
  const std::vector<Vector> vectors = read_vectors("real-mads.txt");
  ASSERT_EQ(vectors.size(), 60);
  for (size_t index = 0; index < vectors.size(); index += 2) {
    SCOPED_TRACE(vectors[index].labels[0]);
    Mad request = vectors[index].mad;
    const MadHeader& response = vectors[index + 1].mad.header();
    EXPECT_TRUE(request.header().expects_response());
    EXPECT_TRUE(response.is_response());
    EXPECT_EQ(get_low_half(request.header().tid), get_low_half(response.tid));
    EXPECT_NE(find_method_name(response.mgmt_class, response.method), nullptr);
    EXPECT_NE(find_status_name(response.get_status_code()), nullptr);
    if (!has_oui(response.mgmt_class)) {
      EXPECT_NE(find_attribute_name(response.mgmt_class, response.attr_id), nullptr);
    }
    request.convert_to_response(response.get_status_code());
    EXPECT_EQ(request.header().method, response.method);
    EXPECT_EQ(+request.header().status, +response.status);
  }
}

TEST(Vectors, CmAttributeNamesMatchKernel) {
  const std::vector<Vector> vectors = read_vectors("real-cm-mads.txt");
  ASSERT_EQ(vectors.size(), 30);
  for (const auto& [labels, mad] : vectors) {
    const std::string label = labels[0].substr(labels[0].find('/') + 1);
    EXPECT_EQ(get_attribute_name(mad.header().mgmt_class, mad.header().attr_id),
              label.substr(0, label.find('-')));
    EXPECT_FALSE(mad.header().expects_response());
  }
}

TEST(Vectors, FieldOffsetsMatchOpenSmAndIbsim) {
  const NodeRecord node =
      parse_records<NodeRecord>(get_captured_mad("sa-noderecord-table", "resp")).at(0);
  EXPECT_EQ(node.lid, Lid(4));
  EXPECT_EQ(node.node.port_guid, Guid(0x0002c90300000401));

  const PathRecord path =
      parse_records<PathRecord>(get_captured_mad("sa-path-get-alias", "resp")).at(0);
  EXPECT_EQ(to_string(path.sgid), "fe80::2:c903:aa00:1");
  EXPECT_EQ(path.dlid, Lid(4));
  EXPECT_EQ(path.pkey, Pkey(0x8010));

  const auto guids =
      parse_records<GuidInfoRecord>(get_captured_mad("sa-guidinfo-set-sm-assigned", "resp"));
  EXPECT_EQ(guids.at(0).guids[2], Guid(0x0014050000000001));

  const PortInfo port = get_captured_mad("smp-portinfo", "resp").view<Smp<PortInfo>>().data;
  EXPECT_EQ(port.sm_lid, Lid(1));
  EXPECT_EQ(port.get_state(), 4);
  EXPECT_EQ(port.guid_cap, 32);
  EXPECT_EQ(get_captured_mad("smp-pkeytable", "resp").view<Smp<PkeyBlock>>().data[2], Pkey(0x8020));
  EXPECT_EQ(get_captured_mad("vendor-ibping", "req").get_oui(), 0x001405);
}

TEST(SaRecords, TruncatedRecordsAndErrorResponsesAreSkipped) {
  EXPECT_EQ(SaRecords(get_captured_mad("sa-noderecord-table-cut", "resp")).size(), 1);
  EXPECT_EQ(SaRecords(get_captured_mad("sa-path-table-empty", "resp")).size(), 0);
  EXPECT_EQ(SaRecords(get_captured_mad("sa-path-get-no-shared-pkey", "resp")).size(), 0);

  Mad table = get_captured_mad("sa-noderecord-table", "resp");
  table.view<SaHeader>().attr_offset = 1;
  EXPECT_TRUE(parse_records<NodeRecord>(table).empty());
}

TEST(Mad, ResizePreservesBytesAndZeroFillsRemainder) {
  Mad mad(std::vector<uint8_t>(200, 1));
  mad.append(std::vector<uint8_t>(200, 2));
  EXPECT_EQ(mad.bytes()[199], 1);
  EXPECT_EQ(mad.bytes()[399], 2);
  mad.resize(210);
  EXPECT_EQ(mad.view<Octets<kMadSize>>()[209], 2);
  EXPECT_EQ(mad.view<Octets<kMadSize>>()[210], 0);
}

TEST(Mad, PayloadLengthCountsTheSaHeaderOfEverySegment) {
  Mad table = get_captured_mad("sa-path-table", "resp");
  table.resize(sizeof(SaHeader) + 401);
  table.write_rmpp_header();
  EXPECT_EQ(+table.view<RmppMad>().paylen_newwin, 401 + 3 * 20);
  EXPECT_EQ(table.view<RmppMad>().rmpp_rtime_flags, RmppMad::kActive | RmppMad::kFirst);
}

TEST(Secrets, OnlyKeyFieldsAreMasked) {
  Mad sm_info = get_captured_mad("smp-sminfo", "resp");
  ASSERT_EQ(+sm_info.view<Smp<SmInfo>>().data.sm_key, 1);
  sm_info.view<Smp<SmInfo>>().mkey = 7;
  mask_keys(sm_info);
  EXPECT_EQ(+sm_info.view<Smp<SmInfo>>().data.sm_key, 0);
  EXPECT_EQ(+sm_info.view<Smp<SmInfo>>().mkey, 0);
  EXPECT_EQ(sm_info.view<Smp<SmInfo>>().data.guid, Guid(0x0002c90300000101));

  Mad service =
      make_sa_request(UMAD_METHOD_SET, 0, ServiceRecord{.id = 5, .key = {9}, .name = {'a'}});
  service.view<SaHeader>().sm_key = 1;
  mask_keys(service);
  EXPECT_EQ(
      to_hex(service.bytes()),
      to_hex(make_sa_request(UMAD_METHOD_SET, 0, ServiceRecord{.id = 5, .name = {'a'}}).bytes()));
}

TEST(Text, ParseGuidAcceptsCommonFormats) {
  for (const char* text : {"0x0002c903aa000001", "0X2C903AA000001", "0002c903AA000001",
                           "0002:c903:aa00:0001", "00:02:c9:03:aa:00:00:01"}) {
    EXPECT_EQ(parse_guid(text), Guid(0x0002c903aa000001)) << text;
  }
  for (const char* text : {"", "0x", "12345", "0002c903aa0000011", "0002:c903:aa00", "0002:c903::1",
                           "00002:c903:aa00:0001", "0x0002c903aa00000g", "-002c903aa000001"}) {
    EXPECT_EQ(parse_guid(text), std::nullopt) << text;
  }
}

TEST(Text, GidsRoundTrip) {
  for (const char* text : {"198.51.100.10", "fe80::2:c903:0:1"}) {
    EXPECT_EQ(to_string(parse_gid(text).value()), text);
  }
  EXPECT_EQ(parse_gid("::ffff:192.0.2.1"), parse_gid("192.0.2.1"));
  EXPECT_EQ(parse_gid("192.0.2"), std::nullopt);
}

TEST(Mad, MovedFromLongMessageHasDatagramSize) {
  Mad first(std::vector<uint8_t>(1000, 7));
  Mad second = std::move(first);
  // NOLINTBEGIN(*-use-after-move, *.Move): that is what is being tested.
  EXPECT_EQ(first.size(), kMadSize);
  first = std::move(second);
  EXPECT_EQ(second.size(), kMadSize);
  // NOLINTEND(*-use-after-move, *.Move)
  EXPECT_EQ(first.bytes().back(), 7);
  EXPECT_EQ(first.size(), 1000);
}

TEST(PkeyMap, ALimitedKeyIsSatisfiedByAFullOneButNotTheReverse) {
  PortTables port;
  port.set_pkeys({Pkey(0x7fff), Pkey(), Pkey(0x8010), Pkey(0x0020), Pkey(0x8030), Pkey(0x0030)});
  const PkeyMap map(std::vector{Pkey(0x0010), Pkey(0x8020), Pkey(0x8040), Pkey(0x8010)}, port);
  EXPECT_EQ(map.get_table(), (std::vector{Pkey(0x0010), Pkey(), Pkey(), Pkey(0x8010)}));
  EXPECT_EQ(map.find_index(Partition(0x10)), VirtualPkeyIndex(3));
  EXPECT_FALSE(map.has_partition(Partition(0)));
  EXPECT_EQ(port.find_index(Pkey(0x0010)), PhysicalPkeyIndex(2));
  EXPECT_EQ(port.find_index(Pkey(0x0030)), PhysicalPkeyIndex(5));
  EXPECT_EQ(port.find_index(Pkey(0)), std::nullopt);
}

TEST(GidMap, IndexIsStableWhenOtherAddressIsAbsent) {
  const Gid absent = parse_gid("192.0.2.1").value(), duplicate = parse_gid("192.0.2.2").value();
  PortTables port;
  port.set_gids({{duplicate, Vlan(200), 1},
                 {duplicate, Vlan(200)},
                 {duplicate, Vlan(100)},
                 {absent, Vlan(7)}});
  const GidMap map(std::vector{absent, duplicate}, std::vector{Vlan(100), Vlan(200)}, port);
  EXPECT_EQ(map.get_table(),
            (std::vector<GidEntry>{{}, {duplicate, Vlan(100)}, {duplicate, Vlan(200)}}));
  EXPECT_EQ(port.find_index(duplicate, Vlan(200)), PhysicalGidIndex(1));  // RoCE v2 before v1.
}

}  // namespace
}  // namespace madtun
