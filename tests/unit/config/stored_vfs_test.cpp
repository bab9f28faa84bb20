#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <set>

#include "config/keys.hpp"
#include "config/toml_file.hpp"
#include "control/messages.hpp"

namespace madtun {
namespace {

Config parse_with_stored_vfs(const std::string& file, const StoredVfs& vfs) {
  return add_stored_vfs(parse_config(file, "m.toml"), vfs);
}

// Deployed hosts have files in this format, so every later release must read it.
constexpr std::string_view kVfsVersion1 =
    R"({"version":1,"vfs":[{"name":"b","settings":{"pkeys":"0x8010,7fff"}},)"
    R"({"name":"a","settings":{}}]})";

TEST(VfsFile, Version1GetsExplicitDefaultPartition) {
  const StoredVfs expected{{"b", {{"pkeys", "0x8010,7fff"}}}, {"a", {{"pkeys", "0x7fff"}}, true}};
  EXPECT_EQ(parse_vf_records(std::string(kVfsVersion1)).stored, expected);
  EXPECT_EQ(parse_vf_records(format_vf_records(expected, {})).stored, expected);
}

TEST(VfsFile, NoFlippedBitChangesARecord) {
  const StoredVfs stored{{"b", {{"pkeys", "0x8010"}}}};
  const VfIdentities identities{
      {.name = "a", .instance = 7, .guid = Guid(0x0214), .suspended = true, .absent_since = 9},
      {.name = "b", .is_stored = true, .instance = UINT64_MAX, .port = "ib", .owner = "1:"}};
  const std::string text = format_vf_records(stored, identities);
  ASSERT_EQ(parse_vf_records(text).identities, identities);
  for (size_t bit = 0; bit < text.size() * 8; ++bit) {
    std::string damaged = text;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << bit % 8));
    EXPECT_THROW(parse_vf_records(damaged), std::runtime_error) << damaged;
  }
}

TEST(VfsFile, TruncatedOrMalformedFileIsRejected) {
  for (size_t size = 0; size < kVfsVersion1.size(); ++size) {
    EXPECT_THROW(parse_vf_records(std::string(kVfsVersion1.substr(0, size))), std::runtime_error)
        << size;
  }
  for (const std::string vfs : {"null", "[1]", R"([{"name":"a","settings":{"rate":1}}])",
                                R"([{"name":"a","settings":{}},{"name":"a","settings":{}}])"}) {
    EXPECT_THROW(parse_vf_records(R"({"version":1,"vfs":)" + vfs + "}"), std::runtime_error) << vfs;
  }
}

TEST(VfsFile, VersionThatCastsToOneIsRejected) {
  for (const std::string version : {"4294967297", "-4294967295", "1.5", "true", "1e128"}) {
    EXPECT_THROW(parse_vf_records(R"({"vfs":[],"version":)" + version + "}"), std::runtime_error)
        << version;
  }
}

TEST(StoredVfs, InvalidVfReservesNoGuid) {
  const Config config = parse_with_stored_vfs("", {{"a", {{"guid", "0x1"}, {"window", "0"}}},
                                                   {"b", {{"guid", "0x1"}}},
                                                   {"c", {{"guid", "0x1"}}}});
  ASSERT_EQ(config.vfs.size(), 1);
  EXPECT_EQ(config.vfs[0].policy.name, "b");
  EXPECT_EQ(config.stored.size(), 3);
  EXPECT_EQ(config.invalid_vfs.at("c"),
            "vf c: guid: 0x0000000000000001 is a duplicate of vf b's; expected a unique GUID");
}

TEST(StoredVfs, AddressOfFileVfIsRejected) {
  const Config config = parse_with_stored_vfs("vf.a = {gids = '198.51.100.1', vlan = 5}",
                                              {{"b", {{"gids", "198.51.100.1"}, {"vlans", "4,5"}}},
                                               {"c", {{"gids", "198.51.100.1"}, {"vlans", "4"}}}});
  EXPECT_EQ(config.find_vf("b"), nullptr);
  EXPECT_NE(config.find_vf("c"), nullptr);
}

TEST(StoredVfs, VfAboveCountLimitIsInvalid) {
  StoredVfs vfs;
  for (size_t index = 1; index <= kMaxVfs; ++index) vfs.push_back({std::to_string(index), {}});
  const Config config = parse_with_stored_vfs("[vf.blue]", vfs);
  EXPECT_EQ(config.vfs.size(), kMaxVfs);
  EXPECT_EQ(config.invalid_vfs.at("4096"), "vf 4096: the VF count is at its limit of 4096");
}

TEST(Settings, PrintedKeysParseToSamePolicy) {
  const Config config = parse_config(R"(
    vf.a = {guid = "shared", sa = "open", diagnostics = "read", rate = "unlimited", classes = []}
    vf.b = {guid = 0x5, pkeys = [0x10, 0x8020], window = 2, verbs = true, owner = "root:7"}
    vf.c = {gids = ["198.51.100.1", "2001:db8::1"], vlan = 7, classes = ["cm", 0x32]}
    vf.d = {gids = "198.51.100.1", vlans = ["untagged", 8], max_connections = 1, tos = 0}
    vf.e = {guid = "sm", max_groups = 2, max_services = 3, max_subscriptions = 4}
    vf.g = {rdma_cm = true, pkeys = [1, 2], addresses = ["192.0.2.1", "fd00::1"], address_pkey = 2}
    vf.m = {managed_by = "slurm"}
    vf.f = {guid = 0x6, pci = "0000:03:00.2"})",
                                     "m.toml");
  std::set<std::string> printed_keys;
  for (const VfConfig& vf : config.vfs) {
    std::string text = format_toml_vf_header(vf.policy.name) + "\n";
    const Json settings = keys_to_json(get_vf_keys(), vf);
    for (const auto& [key, value] : settings.items()) {
      text += format_toml_entry(key, value) + "\n";
      printed_keys.insert(key);
    }
    const VfConfig reparsed = parse_config(text, "m.toml").vfs.at(0);
    EXPECT_TRUE(reparsed.policy == vf.policy && reparsed.owner == vf.owner) << text;
  }
  EXPECT_EQ(printed_keys.size(), get_vf_keys().size());
}

TEST(Settings, TomlWriterOutputParsesToSameKeysAndValues) {
  for (const std::string text : {"plain", "web.1", "", "a b", R"(a\x1b"')", "\t\n\x1b\x7f", "Л"}) {
    const Json items(std::vector(100, text));  // Long enough to be wrapped.
    const std::string toml = format_toml_vf_header(text) + "\n" + format_toml_entry(text, items);
    const Value root = parse_toml(toml, "m.toml");
    const Value& table = root.at("vf").items.at(0);
    EXPECT_EQ(table.key, text) << toml;
    EXPECT_EQ(table.items.at(0).key, text) << toml;
    EXPECT_EQ(table.items.at(0).items.at(99).text, text) << toml;
  }
}

template <class Target>
void expect_defaults_change_nothing(const Keys<Target>& keys, const std::string& table_header) {
  const Json defaults = keys_to_json(keys, Target());
  ASSERT_FALSE(defaults.empty());
  for (const auto& [key, value] : defaults.items()) {
    const std::string line = format_toml_entry(key, value) + "\n";
    EXPECT_NE(describe_keys().find("#" + line), std::string::npos) << line;
    EXPECT_EQ(Json(diff_configs(parse_config(table_header, "m.toml"),
                                parse_config(table_header + line, "m.toml"))),
              Json::array())
        << line;
  }
}

TEST(Settings, DefaultsInHelpEqualEffectiveDefaults) {
  expect_defaults_change_nothing(get_service_keys(), "");
  expect_defaults_change_nothing(get_port_keys(), "[port.a]\ndevice = 'mlx5_0'\n");
  expect_defaults_change_nothing(get_vf_keys(), "[vf.a]\n");
}

TEST(Settings, DiffListsChangedKeysAndValues) {
  const Config before = parse_config("vf.a = {}\nvf.b = {}\nport.p = {}", "m.toml");
  const Config after = parse_config(
      "cdi_file = '/c'\nvf.b = {rate = 1, owner = 0}\nport.p = {path_cache = false}", "m.toml");
  EXPECT_EQ(Json(diff_configs(before, after)), Json::parse(R"([
    {"kind": "vf", "name": "a", "change": "removed", "keys": [], "values": [
      {"key": "origin", "old": "file", "new": null}, {"key": "port", "old": "p", "new": null}]},
    {"kind": "cdi_file", "name": "/c", "change": "added", "keys": [], "values": []},
    {"kind": "port", "name": "p", "change": "changed", "keys": ["path_cache"], "values": [
      {"key": "path_cache", "old": 5, "new": 0}]},
    {"kind": "vf", "name": "b", "change": "changed", "keys": ["owner", "rate"], "values": [
      {"key": "owner", "old": null, "new": "0"}, {"key": "rate", "old": 5000, "new": 1}]}])"));
}

}  // namespace
}  // namespace madtun
