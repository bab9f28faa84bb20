// The VF settings that a ResourceClaim is allocated, and the claims that are rejected.
#include "integrations/kubernetes/claim.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <set>
#include <utility>

#include "integrations/kubernetes/claim_vfs.hpp"

namespace madtun {
namespace {

using Keys = std::map<std::string, std::string>;

class ClaimTest : public testing::Test {
 protected:
  Json& get_devices() { return claim_["status"]["allocation"]["devices"]; }
  Json& get_parameters() { return get_devices()["config"][0]["opaque"]["parameters"]; }
  std::vector<Allocation> get_allocations() {
    return parse_allocations(claim_, id_, "node1", [&](const std::string& name) {
      return name == "tenants" ? config_map_ : Json();
    });
  }
  Allocation get_allocation() { return get_allocations().at(0); }
  void add_result(const std::string& request, const std::string& device) {
    get_devices()["results"].push_back(
        {{"request", request}, {"driver", "madtun"}, {"pool", "node1"}, {"device", device}});
  }
  Keys get_keys() { return get_allocation().keys; }
  std::string get_error_message() {
    try {
      get_keys();
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "none";
  }

  ClaimId id_{"blue", "example", "2ba8a0a2-a191-4347-86ad-a1fdecf87788"};
  Json claim_ = Json::parse(R"({
    "metadata": {"uid": "2ba8a0a2-a191-4347-86ad-a1fdecf87788"},
    "status": {
      "reservedFor": [{"resource": "pods", "name": "example"}],
      "allocation": {"devices": {
        "results": [{"request": "vf", "driver": "madtun", "pool": "node1", "device": "d"}],
        "config": [{"source": "FromClass", "opaque": {"driver": "madtun", "parameters": {
          "defaults": {"rate": 1000, "window": 8},
          "namespaces": {"blue": {"pkeys": "0x8010", "window": 4}, "red": null}}}}]}}}})");
  Json config_map_ = Json::parse(R"({"data": {
    "blue": "{\"pkeys\": [\"0x8010\"], \"window\": 4}", "red": "pkeys: 1"}})");
  const Keys blue_keys_{{"pkeys", "0x8010"}, {"rate", "1000"}, {"window", "4"}};
};

TEST_F(ClaimTest, NamespaceKeysOverrideDefaults) {
  EXPECT_EQ(get_allocation(), (Allocation{"vf", "d", blue_keys_}));
  id_.namespace_ = "red";
  EXPECT_EQ(get_keys(), (Keys{{"rate", "1000"}, {"window", "8"}}));
  id_.namespace_ = "unlisted";
  EXPECT_EQ(get_error_message(), "the DeviceClass does not allow namespace unlisted");
}

TEST_F(ClaimTest, NamespaceKeysAreReadFromConfigMap) {
  get_parameters().erase("namespaces");
  get_parameters()["configMap"] = "tenants";
  EXPECT_EQ(get_keys(), blue_keys_);
  id_.namespace_ = "red";
  EXPECT_EQ(get_error_message(), "in ConfigMap tenants, red is not a JSON object");
  id_.namespace_ = "unlisted";
  EXPECT_EQ(get_error_message(), "the DeviceClass does not allow namespace unlisted");
}

TEST_F(ClaimTest, ManagedByIdentifiesClaimAndDevice) {
  const std::string text = make_managed_claim(id_, get_allocation(), 65400).to_string();
  const ManagedClaim parsed = parse_managed_claim(get_vf_name(id_, 0), text).value();
  EXPECT_EQ(parsed.claim.fields(), std::as_const(id_).fields());
  EXPECT_EQ(parsed.device, "d");
  EXPECT_NE(make_managed_claim(id_, {"vf", "d", {}}, 65400).to_string(), text);
  EXPECT_FALSE(parse_managed_claim("blue", text));
  EXPECT_FALSE(parse_managed_claim(get_vf_name(id_, 0), "slurm"));
}

TEST_F(ClaimTest, YamlNumbersAndBooleansAreConvertedToKeyText) {
  get_parameters() = Json::parse(R"({"namespaces": {"blue":
      {"pkeys": [4096, "0x7fff"], "diagnostics": false, "verbs": false, "classes": []}}})");
  const Keys expected{
      {"pkeys", "0x1000,0x7fff"}, {"diagnostics", "off"}, {"verbs", "false"}, {"classes", ""}};
  EXPECT_EQ(get_keys(), expected);
}

TEST_F(ClaimTest, ConfigurationFromClaimIsRejectedForAnyRequest) {
  Json claim_config = get_devices()["config"][0];
  claim_config["source"] = "FromClaim";
  claim_config["requests"] = Json::array({"another"});
  get_devices()["config"].push_back(claim_config);
  EXPECT_EQ(get_error_message(), "a claim may not configure its VF; only its DeviceClass may");
}

TEST_F(ClaimTest, OtherDriversDevicesAndConfigurationsAreIgnored) {
  get_devices()["results"].push_back({{"request", "gpu"}, {"driver", "gpu"}, {"pool", "all"}});
  get_devices()["config"].push_back({{"source", "FromClaim"}, {"opaque", {{"driver", "gpu"}}}});
  EXPECT_EQ(get_keys(), blue_keys_);
}

TEST_F(ClaimTest, OnlyConfigurationOfMatchingRequestApplies) {
  get_devices()["results"][0]["request"] = "vf/second";
  for (const char* request : {"vf", "vf/second"}) {
    get_devices()["config"][0]["requests"] = Json::array({request});
    EXPECT_EQ(get_keys(), blue_keys_);
  }
  get_devices()["config"][0]["requests"] = Json::array({"vf/first"});
  EXPECT_EQ(get_error_message(), "the DeviceClass has 0 configurations for madtun; expected one");
}

TEST_F(ClaimTest, TwoConfigurationsAreRejected) {
  get_devices()["config"].push_back(Json(get_devices()["config"][0]));
  EXPECT_EQ(get_error_message(), "the DeviceClass has 2 configurations for madtun; expected one");
}

TEST_F(ClaimTest, AdminAccessIsRejectedForAnyDevice) {
  add_result("vf", "e");
  get_devices()["results"][1]["adminAccess"] = true;
  EXPECT_EQ(get_error_message(), "a VF cannot be claimed with adminAccess");
}

TEST_F(ClaimTest, EachDeviceGetsKeysOfItsRequest) {
  add_result("vf", "e");
  add_result("storage", "f");
  get_devices()["config"].push_back(Json(get_devices()["config"][0]));
  get_devices()["config"][0]["requests"] = Json::array({"storage"});
  get_devices()["config"][1]["requests"] = Json::array({"vf"});
  get_parameters() = Json::parse(R"({"namespaces": {"blue": {"device_name": "mlx5_0"}}})");
  EXPECT_THAT(
      get_allocations(),
      testing::ElementsAre(Allocation{"vf", "d", blue_keys_}, Allocation{"vf", "e", blue_keys_},
                           Allocation{"storage", "f", {{"device_name", "mlx5_0"}}}));
  add_result("storage", "g");
  EXPECT_THAT(get_error_message(), testing::HasSubstr("gives each the device_name mlx5_0"));
}

TEST_F(ClaimTest, EachIndexHasUniqueNameAndLocallyAdministeredGuid) {
  const std::string managed_by = make_managed_claim(id_, get_allocation(), 65400).to_string();
  std::set<std::string> names;
  std::set<Guid> guids;
  for (size_t index = 0; index < kMaxClaimVfs; ++index) {
    EXPECT_TRUE(names.insert(get_vf_name(id_, index)).second);
    EXPECT_TRUE(guids.insert(derive_guid(id_, index)).second);
    EXPECT_EQ(derive_guid(id_, index).value() >> 56 & 3, 2U);
    EXPECT_EQ(parse_managed_claim(get_vf_name(id_, index), managed_by).value().claim.uid, id_.uid);
    add_result("vf", "d");
  }
  EXPECT_EQ(get_error_message(), "the claim requests 33 VFs; expected at most 32");
}

TEST_F(ClaimTest, InvalidClassParameterIsNamedInError) {
  for (const auto& [text, expected_error] :
       Keys{{R"([])", "parameters is not a mapping"},
            {R"({"namespace": {}})", "has the parameter \"namespace\""},
            {R"({"namespaces": ["blue"]})", "namespaces is not a mapping"},
            {R"({"namespaces": {"blue": "0x8010"}})", "namespace blue is not a mapping"},
            {R"({"defaults": 1, "namespaces": {"blue": {}}})", "defaults is not a mapping"},
            {R"({"namespaces": {"blue": {"guid": "shared"}}})", "sets guid"},
            {R"({"defaults": {"owner": 0}, "namespaces": {"blue": {}}})", "sets owner"},
            {R"({"namespaces": {"blue": {"managed_by": "x"}}})", "sets managed_by"},
            {R"({"configMap": "tenants", "defaults": {"managed_by": "x"}})", "sets managed_by"},
            {R"({"configMap": "absent"})", "has no ConfigMap absent"},
            {R"({"configMap": "../secrets/x"})", "is not a valid name"},
            {R"({"configMap": "tenants", "namespaces": {}})", "both configMap and namespaces"},
            {R"({"defaults": {}})", "does not allow namespace blue"}}) {
    get_parameters() = Json::parse(text);
    EXPECT_THAT(get_error_message(), testing::HasSubstr(expected_error));
  }
}

TEST_F(ClaimTest, ClaimIsInUseOnlyWhileReservedOnThisNode) {
  EXPECT_TRUE(is_in_use(claim_, id_, "node1"));
  EXPECT_FALSE(is_in_use(claim_, id_, "node2"));
  EXPECT_FALSE(is_in_use(Json(), id_, "node1"));
  EXPECT_FALSE(is_in_use(claim_, {"blue", "example", "different-uid"}, "node1"));
  claim_["status"].erase("reservedFor");
  EXPECT_FALSE(is_in_use(claim_, id_, "node1"));
  EXPECT_THAT(get_error_message(), testing::HasSubstr("no longer has a device"));
}

TEST_F(ClaimTest, VfNameAndGuidAreDerivedFromClaimUid) {
  EXPECT_EQ(get_vf_name(id_, 0), "k8s-2ba8a0a2-a191-4347-86ad-a1fdecf87788");
  EXPECT_EQ(to_string(derive_guid(id_, 0)), "0x02ada1fdecf87788");
  id_.uid.replace(0, 3, "../");
  EXPECT_THROW(get_vf_name(id_, 0), std::runtime_error);
}

TEST(ReleasedClaimFileTest, FileParsesAndMatchesItsClaimAndStoredVf) {
  const auto read_json = [](const std::string& name) {
    return Json::parse(std::ifstream(MADTUN_SOURCE_DIR "/tests/golden/489b7a1/kubernetes/" + name));
  };
  const std::string vf_name = "k8s-2ba8a0a2-a191-4347-86ad-a1fdecf87780";
  const auto record = parse_message<ClaimRecord>(read_json("claims/" + vf_name + ".json"));
  EXPECT_EQ(get_vf_name(record.claim, 0), vf_name);
  EXPECT_EQ(to_string(derive_guid(record.claim, 0)), read_json("guids.json").value(vf_name, ""));
  EXPECT_EQ(record.claim.namespace_, "blue");
  EXPECT_EQ(record.group, 65400U);
  // The driver replaces the keys of a VF whose stored allocation differs from its claim's.
  const Json claim = read_json("resource-claims.json").at(record.claim.name);
  EXPECT_EQ(std::vector{record.allocation},
            parse_allocations(claim, record.claim, "node1", nullptr));
}

}  // namespace
}  // namespace madtun
