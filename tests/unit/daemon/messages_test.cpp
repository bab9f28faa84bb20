#include "control/messages.hpp"

#include <gtest/gtest.h>

namespace madtun {
namespace {

TEST(Messages, FieldsSerializeInDeclarationOrderAfterBaseFields) {
  const MadCount row{{"ib0", "none"}, "SA", "in", "drop", "no_vf", 7};
  EXPECT_EQ(Json(row).dump(), R"({"port":"ib0","owner":"none","vf":null,"class":"SA",)"
                              R"("direction":"in","verdict":"drop","reason":"no_vf","count":7})");
}

TEST(Messages, IdentifiersUseTheStandardNotationAndRoundTrip) {
  const VfStatus vf{.guid = Guid(0x0002'c903'aa00'0001),
                    .pkeys = {Pkey(0x8010)},
                    .gids = {{parse_gid("10.0.0.1"), Vlan(5)}, {}}};
  const Json json = vf;
  EXPECT_EQ(json["guid"], "0x0002c903aa000001");
  EXPECT_EQ(json["pkeys"].dump(), R"(["0x8010"])");
  EXPECT_EQ(json["gids"].dump(), R"([{"gid":"10.0.0.1","vlan":5},{"gid":null,"vlan":null}])");
  EXPECT_EQ(Json(parse_message<VfStatus>(json)), json);
}

TEST(Messages, MissingOrNullFieldsKeepDefaultsAndUnknownFieldsAreIgnored) {
  const auto vf = parse_message<VfStatus>(
      Json::parse(R"({"name":"blue","state":null,"pkeys":null,"listeners":null,"mood":[1]})"));
  EXPECT_EQ(Json(vf), Json(VfStatus{.name = "blue"}));
}

TEST(Messages, ValueOfTheWrongTypeThrows) {
  for (const char* text : {R"({"filter":5})", R"({"filter":{"vf":5}})", R"({"last":"5"})", "[]"}) {
    EXPECT_THROW(parse_message<TraceRequest>(Json::parse(text)), Json::exception) << text;
  }
}

TEST(Messages, OutOfRangeIntegerThrows) {
  EXPECT_EQ(parse_message<TraceFilter>({{"class", 255}}).class_, 255);
  for (const Json& mgmt_class : Json::array({256, -1, 3.5, 1e128})) {
    EXPECT_THROW(parse_message<TraceFilter>({{"class", mgmt_class}}), Json::exception)
        << mgmt_class;
  }
}

TEST(Messages, RequestsRequireTheControlRoleByDefault) {
  EXPECT_TRUE(is_allowed_for<ReloadRequest>(ClientRole::control));
  EXPECT_FALSE(is_allowed_for<ReloadRequest>(ClientRole::monitor));
  EXPECT_TRUE(is_allowed_for<StatusRequest>(ClientRole::monitor));
}

}  // namespace
}  // namespace madtun
