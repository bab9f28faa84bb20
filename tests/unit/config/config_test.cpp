#include "config/config.hpp"

#include <gtest/gtest.h>

#include <format>

#include "mad/text.hpp"

namespace madtun {
namespace {

Config parse_text(const std::string& text) { return parse_config(text, "/etc/m.toml"); }
VfPolicy parse_vf_policy(const std::string& line) {
  return parse_text("[vf.blue]\n" + line).vfs.at(0).policy;
}

std::string get_errors(const std::string& text) {
  try {
    parse_config(text, "m.toml");
    return "no error";
  } catch (const ConfigError& error) {
    return error.what();
  }
}

std::string repeat_with_index(int count, const std::string& prefix, const std::string& suffix) {
  std::string text;
  for (int index = 0; index < count; ++index)
    text.append(prefix).append(std::to_string(index)).append(suffix);
  return text;
}

TEST(Config, EmptyVfTableGetsDefaults) {
  const Config config = parse_text("[vf.blue]");
  EXPECT_EQ(config.runtime_dir, "/run/madtun");
  EXPECT_EQ(config.state_dir, "/var/lib/madtun");
  ASSERT_EQ(config.ports.size(), 1);
  EXPECT_EQ(config.ports[0].hardware.device, "");
  EXPECT_EQ(config.vfs.at(0).port, "default");
  const VfPolicy& vf = config.vfs.at(0).policy;
  EXPECT_EQ(vf.guid_mode, GuidMode::generated);
  EXPECT_TRUE(vf.pkeys.empty());
  EXPECT_EQ(vf.classes, 1 << 0x07);
  EXPECT_EQ(vf.rate, 5000);
  EXPECT_EQ(vf.window, 64);
}

TEST(Config, RdmaCmRequiresCm) {
  const std::string vf = "[vf.blue]\nrdma_cm = true\n", roce_vf = vf + "gids = ['192.0.2.1']\n";
  EXPECT_TRUE(parse_text(vf).vfs.at(0).policy.rdma_cm);
  EXPECT_NE(get_errors(roce_vf + "classes = []").find("classes does not include CM"),
            std::string::npos);
  EXPECT_TRUE(parse_text(roce_vf).warnings.empty());
}

TEST(Config, AddressesAreInFirstPartitionUnlessAddressPkeyIsSet) {
  const std::string keys =
      "rdma_cm = true\npkeys = [0x8010, 0x0020]\naddresses = [' 192.0.2.1', 'FD00::0:1']\n";
  const VfPolicy vf = parse_vf_policy(keys + "guid = 'shared'");
  EXPECT_EQ(vf.addresses, (std::vector{*parse_gid("192.0.2.1"), *parse_gid("fd00::1")}));
  EXPECT_EQ(vf.get_address_partition(), Partition(0x10));
  for (const std::string spelling : {"0x0020", "0x8020", "'0X20'", "32"}) {
    EXPECT_EQ(parse_vf_policy(keys + "address_pkey = " + spelling).get_address_partition(),
              Partition(0x20));
  }
  EXPECT_TRUE(parse_vf_policy("addresses = []").addresses.empty());
}

TEST(Config, InvalidAddressErrorNamesTheFault) {
  const std::pair<std::string, std::string> cases[] = {{"192.0.2.1/24", "has a prefix length"},
                                                       {"fd00::1/64", "has a prefix length"},
                                                       {"224.0.0.1", "is not unicast"},
                                                       {"255.255.255.255", "is not unicast"},
                                                       {"0.1.2.3", "is not unicast"},
                                                       {"127.0.0.2", "is a loopback address"},
                                                       {"::1", "is a loopback address"},
                                                       {"fe80::1", "is link-local"},
                                                       {"::ffff:192.0.2.9", "is listed twice"},
                                                       {"ff02::1", "is not valid"},
                                                       {"0.0.0.0", "is not valid"},
                                                       {"::", "is not valid"},
                                                       {"192.0.2", "is not valid"},
                                                       {"node1", "is not valid"}};
  for (const auto& [address, fault] : cases) {
    EXPECT_EQ(
        get_errors(std::format(
            "vf.a = {{rdma_cm = true, pkeys = 1, addresses = ['192.0.2.9', '{}']}}", address)),
        std::format(R"(m.toml:1: vf a: addresses: "{}" {}; expected a list of unicast IP )"
                    R"(addresses, such as ["198.51.100.10"])",
                    address, fault));
  }
  const std::string vf = "[vf.a]\nrdma_cm = true\npkeys = 1\naddresses = [";
  EXPECT_EQ(get_errors(vf + repeat_with_index(16, "'192.0.2.1", "',") + "]"), "no error");
  EXPECT_TRUE(
      get_errors(vf + repeat_with_index(17, "'192.0.2.1", "',") + "]").contains("over 16 entries"));
}

TEST(Config, RdmaCmKeyThatConflictsWithAnotherKeyHasOneError) {
  const std::string valid = "rdma_cm = true, pkeys = 0x8010, addresses = '192.0.2.1', ";
  const std::pair<std::string, std::string> cases[] = {
      {"pkeys = 1, addresses = '192.0.2.1'", "addresses: only RDMA-CM uses them; expected rdma_cm"},
      {"rdma_cm = true, addresses = '192.0.2.1'", "addresses: the VF is in no partition"},
      {valid + "gids = '192.0.2.2'", "expected its IP addresses in gids only"},
      {valid + "pci = '0000:03:00.2'", "addresses: the guest of a PCI function"},
      {valid + "address_pkey = 0x8020", "address_pkey: 0x8020 is not in pkeys"},
      {valid + "address_pkey = 8010", "address_pkey: 8010 could be hex or decimal"},
      {valid + "tos = 106", "tos: a ToS requires RoCE; on InfiniBand the SM selects"},
      {"pkeys = 1, address_pkey = 1", "address_pkey: the VF has no addresses"},
      {"rdma_cm = true, guid = 'shared'", "expected addresses to be set"},
      {"rdma_cm = true, guid = 'shared', addresses = []", "expected addresses to be set"},
      {"rdma_cm = true, pci = '0000:03:00.2'", "rdma_cm: the guest of a PCI function"}};
  for (const auto& [keys, expected_text] : cases) {
    const std::string errors = get_errors("vf.a = {" + keys + "}");
    EXPECT_TRUE(errors.contains(expected_text) && !errors.contains('\n')) << errors;
  }
}

TEST(Config, AddressIsUniqueInItsPartitionAcrossPorts) {
  const std::string text = R"(port.a.device = "a"
    port.b.device = "b"
    vf.red = {port = "a", rdma_cm = true, pkeys = [0x8010, 0x8020], addresses = "192.0.2.1"}
    vf.blue = {port = "b", rdma_cm = true, addresses = "192.0.2.1", pkeys = )";
  EXPECT_EQ(get_errors(text + "0x8020}"), "no error");
  EXPECT_EQ(get_errors(text + "0x0010}"),
            "m.toml:4: vf blue: addresses: 192.0.2.1 is a duplicate of vf red's; expected an "
            "address that is unique in partition 0x0010");
}

TEST(Config, ExampleFileParsesWithoutWarnings) {
  const Config config = read_config(MADTUN_SOURCE_DIR "/systemd/madtun.toml");
  EXPECT_EQ(config.ports.at(0).hardware.to_string(), "mlx5_0/1");
  ASSERT_EQ(config.vfs.size(), 2);
  EXPECT_EQ(to_string(config.vfs[0].policy.guid), "0x0002c903aa000001");
  EXPECT_EQ(config.vfs[1].port, "ib0");
  EXPECT_EQ(config.vfs[1].policy.pkeys, std::vector{Pkey(0x8020)});
  EXPECT_TRUE(config.warnings.empty());
}

TEST(Config, PortsAndVfsKeepFileOrder) {
  const Config config = parse_text(R"(
    port.z = {device = "mlx5_1", number = 2, own_cm = "TRUE"}
    port.a = {device = "mlx5_0"}
    vf.red = {port = "a"}
    vf.blue = {port = "z"})");
  EXPECT_EQ(config.ports.at(0).hardware.to_string(), "mlx5_1/2");
  EXPECT_TRUE(config.ports.at(0).policy.own_cm);
  EXPECT_FALSE(config.ports.at(1).policy.own_cm);
  EXPECT_EQ(config.vfs.at(0).policy.name, "red");
  EXPECT_EQ(config.vfs.at(1).port, "z");
}

TEST(Config, MemoryLimitIsDividedAmongPorts) {
  EXPECT_EQ(parse_text("").ports.at(0).policy.max_memory, size_t{256} << 20);
  const Config config =
      parse_text("max_memory_mib = 8193\nport.a.device = 'a'\nport.b.device = 'b'");
  EXPECT_EQ(config.ports.at(0).policy.max_memory, size_t{8193} << 19);
  EXPECT_EQ(config.ports.at(1).policy.max_memory, size_t{8193} << 19);
  EXPECT_EQ(get_errors("max_memory_mib = 15"),
            "m.toml:1: max_memory_mib: 15 is not valid; expected MiB from 16 to 1048576");
}

TEST(Config, RelativePathsResolveAgainstFileDirectory) {
  const Config config = parse_text("runtime_dir = 'run/'\nstate_dir = '../var/./state'");
  EXPECT_EQ(config.runtime_dir, "/etc/run");
  EXPECT_EQ(config.state_dir, "/var/state");
}

TEST(Config, GuidInAnyNotationParsesToSameValue) {
  for (const std::string spelling :
       {"'0x0002c903aa000001'", "'0X0002C903AA000001'", "'0002c903AA000001'", "'0x2c903aa000001'",
        "'0002:c903:aa00:0001'", "'00:02:C9:03:aa:00:00:01'", "' 0002c903aa000001 '",
        "0x0002c903aa000001"}) {
    const VfPolicy vf = parse_vf_policy("guid = " + spelling);
    EXPECT_EQ(vf.guid_mode, GuidMode::configured) << spelling;
    EXPECT_EQ(to_string(vf.guid), "0x0002c903aa000001") << spelling;
  }
}

TEST(Config, PkeyInAnyNotationParsesToSameValue) {
  for (const std::string spelling :
       {"[0x801a]", "[32794]", "['0X801A']", "['32794']", "['801a']", "0x801a"}) {
    EXPECT_EQ(parse_vf_policy("pkeys = " + spelling).pkeys, std::vector{Pkey(0x801a)}) << spelling;
  }
}

TEST(Config, MixedCaseKeywordsAndQuotedNumbersAreAccepted) {
  EXPECT_EQ(parse_vf_policy("guid = 'AUTO'").guid_mode, GuidMode::generated);
  EXPECT_EQ(parse_vf_policy("guid = 'SM'").guid_mode, GuidMode::assigned);
  EXPECT_EQ(parse_vf_policy("guid = 'Shared'").guid_mode, GuidMode::shared);
  EXPECT_EQ(parse_vf_policy("rate = 'Unlimited'").rate, VfPolicy::kUnlimited);
  EXPECT_EQ(parse_vf_policy("window = '8'").window, 8);
  EXPECT_EQ(parse_vf_policy("classes = ['Cm', '0x32', 0x33]").classes, 1ULL << 0x07 | 3ULL << 0x32);
  EXPECT_EQ(parse_vf_policy("classes = []").classes, 0);
}

TEST(Config, FileWithBomAndCrlfIsAccepted) {
  EXPECT_EQ(parse_text("\xef\xbb\xbf[vf.blue]\r\nrate = 7\r\n").vfs.at(0).policy.rate, 7);
}

TEST(Config, InvalidValueErrorHasValueAndExpectedForm) {
  const std::string guid =
      R"(; expected 16 hex digits such as "0x0002c903aa000001", "auto", "sm" or "shared")";
  const std::string pkeys =
      "; expected a list of keys from 0x0001 to 0xffff, such as [0x8010, 0x8020]";
  const std::string classes = R"(; expected a list of classes up to 0x4f, such as ["cm", "0x32"])";
  const std::pair<std::string, std::string> cases[] = {
      {"guid = '0x0'", R"(guid: "0x0" is zero)" + guid},
      {"guid = 0", "guid: 0 is zero" + guid},
      {"guid = '02:00:00:00:00:00:00:02'",
       R"(guid: "02:00:00:00:00:00:00:02" is the SA's well-known GUID)" + guid},
      {"guid = 'ffff:ffff:ffff:ffff'", R"(guid: "ffff:ffff:ffff:ffff" is reserved)" + guid},
      {"guid = '00:02:c9:03:aa:01'", R"(guid: "00:02:c9:03:aa:01" is not valid)" + guid},
      {"guid = 2481070300000001", "guid: 2481070300000001 is decimal" + guid},
      {R"(guid = "a\nb")", R"(guid: "a\x0ab" has a control character)" + guid},
      {"pkeys = [0]", "pkeys: 0 has partition number 0" + pkeys},
      {"pkeys = [0x7fff, 0x8000]", "pkeys: 0x8000 has partition number 0" + pkeys},
      {"pkeys = [0x18010]", "pkeys: 0x18010 is not valid" + pkeys},
      {"pkeys = [-1]", "pkeys: -1 is not valid" + pkeys},
      {"pkeys = [-100]", "pkeys: -100 is not valid" + pkeys},
      {"pkeys = [8010]", "pkeys: 8010 could be hex or decimal" + pkeys},
      {"pkeys = ['8010']", R"(pkeys: "8010" could be hex or decimal)" + pkeys},
      {"pkeys = [" + repeat_with_index(129, "0x1", ",") + "]",
       "pkeys: [...] has over 128 entries" + pkeys},
      {"classes = ['sa']",
       R"(classes: "sa" is SMP, SA or PMA, which have separate rules)" + classes},
      {"classes = [0x50]", "classes: 0x0050 is reserved" + classes},
      {"rate = 0",
       R"(rate: 0 is not valid; expected MADs per second, from 1 to 10000000, or "unlimited")"},
      {"window = 1.5", "window: 1.5 is not valid; expected a number from 1 to 1024"},
      {"window = 2.0", "window: 2.0 is not valid; expected a number from 1 to 1024"},
      {"port = 'ib0'", R"(port: "ib0" is not a [port]; expected one of default)"},
      {"pkey = 1", R"(unknown key "pkey"; did you mean "pkeys"?)"},
      {"GUID = 1", R"(unknown key "GUID"; did you mean "guid"?)"},
  };
  for (const auto& [line, expected_error] : cases) {
    EXPECT_EQ(get_errors("[vf.blue]\n" + line), "m.toml:2: vf blue: " + expected_error);
  }
}

TEST(Config, UnquotedStringErrorSuggestsQuotes) {
  for (const std::string value : {"auto", "0002:c903:aa00:0001", "0xe41d2d0300000001"}) {
    EXPECT_EQ(get_errors("[vf.blue]\r\nguid = " + value + " # 'comment'\r\n"),
              "m.toml:2: \"" + value +
                  "\" is not valid TOML; expected text in straight quotes, a number or a [list]");
  }
  EXPECT_EQ(
      get_errors("[vf.blue]\nrate = 1\nrate = 2"),
      "m.toml:3: Error while parsing key-value pair: cannot redefine existing integer 'rate'");
}

TEST(Config, SyntaxErrorOutsideValueKeepsParserMessage) {
  for (const std::string line : {"ra te = 1", "rate 1", "rate =", "[vf.blue]", "pkeys = [1 2]"}) {
    EXPECT_TRUE(get_errors("[vf.blue]\n" + line + "\n").starts_with("m.toml:2: Error while"))
        << line;
  }
}

TEST(Config, MultipleErrorsAreReportedOnceInLineOrder) {
  EXPECT_EQ(
      get_errors(R"(state_dir = "~/state"
    port.a = {device = "mlx5_0"}
    port.b = {device = "mlx5_0", number = 1}
    port.c = {number = 2}
    vf.red = {port = "a", guid = "0002:c903:aa00:0001"}
    vf.blue = {port = "a", guid = "0x0002c903aa000001"}
    vf.green = {}
    vf.pink = {port = 1}
    vf.guid = "auto")"),
      R"(m.toml:1: state_dir: "~/state" is not expanded; expected a directory such as "/var/lib/madtun"
m.toml:3: port b: duplicate of port a
m.toml:4: port c: number requires device
m.toml:6: vf blue: guid: 0x0002c903aa000001 is a duplicate of vf red's; expected a unique GUID
m.toml:7: vf green: port: no port is specified; expected one of a, b, c
m.toml:8: vf pink: port: 1 is not valid; expected the name of a [port] table
m.toml:9: "guid" must be inside a named table, such as [vf.NAME])");
}

TEST(Config, UnsafeDirectoryNameIsRejected) {
  for (const std::string name : {"", "..", "a/b", "-x", "a b"}) {
    EXPECT_EQ(get_errors("[vf.'" + name + "']"),
              "m.toml:1: vf name \"" + name +
                  "\" is not valid; expected up to 64 letters, digits, '_', '-' and '.', not "
                  "starting with '-' or '.'");
  }
}

TEST(Config, FirmwareClassProducesWarning) {
  EXPECT_EQ(parse_text("[vf.blue]\nclasses = [0x0a]").warnings,
            std::vector<std::string>{
                "/etc/m.toml:2: vf blue: class 0x0a reaches adapter and switch firmware"});
}

TEST(Config, ExceededLimitIsNamedInError) {
  EXPECT_EQ(parse_text(repeat_with_index(4096, "[vf.v", "]\n")).vfs.size(), 4096);
  EXPECT_EQ(get_errors(repeat_with_index(4097, "[vf.v", "]\n")),
            "m.toml:1: 4097 [vf] tables; the limit is 4096");
  EXPECT_EQ(get_errors(repeat_with_index(100'000, "a", ".") + "z = 1"),
            "m.toml:1: nesting depth exceeds the limit of 16 levels");
  EXPECT_TRUE(
      get_errors(repeat_with_index(101, "key", " = 1\n")).ends_with("\nstopped after 100 errors"));
  EXPECT_EQ(get_errors("\xff\xfe["), "m.toml:1: the file has another encoding; save it as UTF-8");
}

TEST(Config, MissingSaKeyFileIsReported) {
  EXPECT_EQ(get_errors("port.a.sa_key_file = '/absent'"),
            "m.toml:1: port a: sa_key_file: cannot read /absent: no such file");
}

TEST(Config, SmKeyFileIsRejectedWithSaKeyFileAsSuggestion) {
  EXPECT_EQ(get_errors("port.a.sm_key_file = '/a'"),
            R"(m.toml:1: port a: unknown key "sm_key_file"; did you mean "sa_key_file"?)");
}

}  // namespace
}  // namespace madtun
