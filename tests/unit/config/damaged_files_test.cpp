// Files that are too large, too deep, of the wrong kind, or full of control characters.
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "config/config.hpp"
#include "os/files.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

std::string repeat_text(size_t count, const std::string& text) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

std::string get_error(const auto& action) {
  try {
    action();
    return "no error";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::string get_toml_error(const std::string& text) {
  return get_error([&] { parse_config(text, "m.toml"); });
}

bool contains_text(const std::string& text, const std::string& substring) {
  return text.find(substring) != text.npos;
}

class DamagedFiles : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(directory_.data()), nullptr); }
  void TearDown() override { fs::remove_all(directory_); }

  static StoredVfs parse_version1_vfs(const std::string& vfs) {
    return parse_vf_records(R"({"version":1,"vfs":[)" + vfs + "]}").stored;
  }
  static std::string get_json_error(const std::string& vfs) {
    return get_error([&] { parse_version1_vfs(vfs); });
  }

  std::string directory_ = testing::TempDir() + "madtun-XXXXXX";
};

TEST_F(DamagedFiles, ExcessiveNestingOfAnyKindIsRejected) {
  const std::string depth_error = "nesting depth exceeds the limit of 16 levels";
  EXPECT_EQ(get_toml_error("\na = " + repeat_text(100'000, "[")), "m.toml:2: " + depth_error);
  EXPECT_EQ(get_toml_error("[" + repeat_text(17, "'a'.") + "z]"), "m.toml:1: " + depth_error);
  EXPECT_PRED2(contains_text, get_toml_error(repeat_text(100, "a.b.c = [\n{")), depth_error);
  EXPECT_PRED2(contains_text, get_json_error(repeat_text(200'000, "[") + repeat_text(200'000, "]")),
               "line 1: " + depth_error);
  EXPECT_PRED2(contains_text, get_json_error(repeat_text(200'000, R"({"a":)")), depth_error);
}

TEST_F(DamagedFiles, NestingAfterAnyStringSyntaxIsDetected) {
  for (const std::string text :
       {R"('\')", R"("\"")", R"("\\")", R"("""a"""")", "'''\n'''''", "''", "'#'"}) {
    EXPECT_PRED2(contains_text, get_toml_error("a = [" + text + ", " + repeat_text(20, "[")),
                 "nesting depth");
  }
}

TEST_F(DamagedFiles, BracketsInStringsAndCommentsAddNoDepth) {
  const std::string bracket_text = repeat_text(2000, "[{.");
  for (const std::string quote : {"'", "\"", "'''", R"(""")"}) {
    std::string text = "[port.a]\ndevice = ";
    text.append(quote).append(bracket_text).append(quote).append(" # it's ").append(bracket_text);
    EXPECT_EQ(parse_config(text, "m.toml").ports.at(0).hardware.device, bracket_text);
  }
}

TEST_F(DamagedFiles, ExceededSizeLimitIsNamedInError) {
  EXPECT_PRED2(contains_text, get_toml_error("a = [" + repeat_text(200'000, "1,") + "]"),
               "limit of 200000 keys");
  EXPECT_PRED2(contains_text, get_json_error(repeat_text(700'000, "{},") + "{}"),
               "limit of 200000 keys");
  EXPECT_PRED2(contains_text, get_json_error('"' + repeat_text(65536, "a") + '"'),
               "limit of 64 KiB");
  const std::string vf = R"({"name":"a","settings":{}})";
  EXPECT_PRED2(contains_text, get_json_error(repeat_text(8192, vf + ",") + vf),
               "8193 VFs exceed the limit of 8192");
  const std::string path = get_stored_vfs_path(directory_);
  std::ofstream(path) << "{}";
  fs::resize_file(path, size_t{1} << 32);
  EXPECT_PRED2(contains_text, get_error([&] { read_file(path, kMaxVfsFileSize); }),
               "limit of 16384 KiB");
}

TEST_F(DamagedFiles, RecordsAboveReadLimitAreNotFormatted) {
  StoredVfs vfs(kMaxStoredVfs);
  for (size_t index = 0; index < vfs.size(); ++index) vfs[index].name = std::to_string(index);
  EXPECT_EQ(parse_vf_records(format_vf_records(vfs, {})).stored, vfs);
  vfs.push_back({"last", {}});
  EXPECT_PRED2(contains_text, get_error([&] { format_vf_records(vfs, {}); }), "8192 VFs");
}

TEST_F(DamagedFiles, StoredVfErrorCountIsLimited) {
  StoredVf vf{"a", {{"pkeys", repeat_text(30'000, "1,")}}};
  Config config = add_stored_vfs(parse_config("", "m.toml"), {vf});
  EXPECT_PRED2(contains_text, config.invalid_vfs.at("a"), "has over 128 entries");
  for (int index = 0; index < 1000; ++index) vf.settings["key" + std::to_string(index)] = "";
  config = add_stored_vfs(parse_config("", "m.toml"), {vf});
  EXPECT_TRUE(config.invalid_vfs.at("a").ends_with("\nstopped after 10 errors"));
}

TEST_F(DamagedFiles, ControlCharactersAreEscapedInErrors) {
  for (const std::string text :
       {R"(state_dir = "a\u001b[2J")", R"(cdi_file = "a\u009b2J")", R"("\u001b" = 1)",
        R"([vf."\u001b"])", R"([port."\u009b"])", R"(port.a.device = "\u001b")",
        R"(port.a.sa_key_file = "\u001b")", R"(vf.a.owner = "\u001b")", R"(vf.a.port = "\u007f")",
        "'\xc2\x9b' = 1\n'\xc2\x9b' = 1", "a = \x1b"}) {
    const std::string error = get_toml_error(text);
    EXPECT_TRUE(error.starts_with("m.toml:")) << error;
    EXPECT_EQ(error.find_first_of("\x1b\x7f\x9b"), std::string::npos) << error;
  }
  EXPECT_EQ(parse_config("state_dir = '/§/Л'", "m.toml").state_dir, "/§/Л");
}

TEST_F(DamagedFiles, StoredVfControlCharactersAreEscapedExceptTabsInValues) {
  const StoredVfs expected{{R"(a\x1b\x09\x0a)", {{R"(\xc2\x9b)", R"(\x7f)"}, {"pkeys", "1,\t2"}}}};
  EXPECT_EQ(parse_version1_vfs(
                R"({"name":"a\u001b\t\n","settings":{"\u009b":"\u007f","pkeys":"1,\t2"}})"),
            expected);
}

TEST_F(DamagedFiles, SpecialFileIsNotReadReplacedOrRemoved) {
  const std::string fifo = directory_ + "/fifo", device = directory_ + "/device";
  ASSERT_EQ(mkfifo(fifo.c_str(), 0600), 0);
  fs::create_symlink("/dev/zero", device);
  const std::map<std::string, std::string> kinds{{fifo, "the path is a FIFO"},
                                                 {device, "the path is a device"},
                                                 {directory_, "the path is a directory"}};
  for (const auto& entry : kinds) {
    const std::string &path = entry.first, &kind = entry.second;
    EXPECT_PRED2(contains_text, get_error([&] { read_config(path); }), kind);
    EXPECT_PRED2(contains_text, get_toml_error("port.a.sa_key_file = '" + path + "'"), kind);
    EXPECT_PRED2(contains_text, get_error([&] { replace_file(path, "text"); }), kind);
    EXPECT_PRED2(contains_text, get_error([&] { remove_file(path); }), kind);
    EXPECT_TRUE(fs::exists(path));
  }
}

TEST_F(DamagedFiles, ReplaceFileIgnoresStaleTemporaryFile) {
  const std::string file = directory_ + "/file", temporary_path = file + ".new",
                    other = file + "-other";
  ASSERT_EQ(mkfifo(temporary_path.c_str(), 0600), 0);
  replace_file(file, "first");
  replace_file(other, "other");
  fs::create_symlink(other, temporary_path);
  replace_file(file, "second");
  EXPECT_EQ(read_file(file, 99), "second");
  EXPECT_EQ(read_file(other, 99), "other");
}

TEST_F(DamagedFiles, KeyFileWithBomOrWhitespaceIsAccepted) {
  const std::string path = directory_ + "/key", text = "port.a.sa_key_file = '" + path + "'";
  for (const std::string content : {"0x2a", " 42\n",
                                    "\xef\xbb\xbf"
                                    "0X2A\r\n"}) {
    replace_file(path, content);
    EXPECT_EQ(parse_config(text, "m.toml").ports.at(0).policy.sm_key, 42) << content;
  }
  replace_file(path, repeat_text(1025, "1"));
  EXPECT_PRED2(contains_text, get_toml_error(text), "limit of 1 KiB");
}

}  // namespace
}  // namespace madtun
