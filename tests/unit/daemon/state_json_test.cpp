#include "daemon/state/state_json.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace madtun {
namespace {

using Origin = PersistentState::Alias::Origin;

// Files in this format exist on operators' disks, so every later release must parse it.
const char* const kVersion1 = R"({"version":1,"ports":{"mlx5_0/1":{"aliases":[)"
                              R"({"vf":"blue","guid":"0xe41d2d03aa000001","assigned":false},)"
                              R"({"vf":"red","guid":"0x0014050000000001","assigned":true}]}}})";

std::string get_parse_error(const std::string& text) {
  try {
    parse_state_json(text);
    return "no error";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::string make_file_with_port(const std::string& port) {
  return R"({"version":1,"ports":{"p":)" + port + "}}";
}

TEST(StateJson, ReadsVersion1) {
  State state;
  state["mlx5_0/1"].aliases = {{"blue", Guid(0xe41d2d03aa000001), Origin::configured},
                               {"red", Guid(0x0014050000000001), Origin::assigned}};
  EXPECT_EQ(parse_state_json(kVersion1), state);
  EXPECT_EQ(parse_state_json(std::string("\xef\xbb\xbf") + kVersion1 + "\r\n"), state);
}

TEST(StateJson, ReadsKeysInAnyOrderAndSkipsUnknownOnes) {
  PersistentState port{.requests = {{"a", {0xab}}}, .connections = {{"b", {0xcd}}}};
  EXPECT_EQ(
      parse_state_json(R"({"note":{"ports":[1]},"ports":{"p":{"connections":[{"bytes":"cd)" +
                       std::string(270, '0') + R"(","vf":"b","x":[{"vf":1}]}],"aliases":[],)" +
                       R"("requests":[{"vf":"a","bytes":"ab)" + std::string(510, '0') +
                       R"("}]}},"version":1})"),
      (State{{"p", port}}));
}

TEST(StateJson, RejectsAFileTruncatedAtAnyOffset) {
  const std::string complete_text = kVersion1;
  for (size_t size = 0; size < complete_text.size(); ++size) {
    EXPECT_EQ(get_parse_error(complete_text.substr(0, size)), "the file is truncated or corrupt")
        << size;
  }
}

TEST(StateJson, RejectsAnInvalidStructure) {
  for (const std::string& text : std::vector<std::string>{
           "1", "[]", "{}", R"({"version":1})", R"({"ports":{}})", R"({"version":1,"ports":[]})",
           R"({"version":"1","ports":{}})", make_file_with_port("{}"), make_file_with_port("[]"),
           make_file_with_port("1"), make_file_with_port(R"({"aliases":{}})"),
           make_file_with_port(R"({"aliases":[1]})"), make_file_with_port(R"({"aliases":[[]]})"),
           make_file_with_port(R"({"aliases":[],"requests":[{}]})")}) {
    EXPECT_EQ(get_parse_error(text), "the file is truncated or corrupt") << text;
  }
}

TEST(StateJson, RejectsANewerVersion) {
  for (const char* text : {R"({"version":2})", R"({"ports":[7],"version":2})"}) {
    EXPECT_EQ(get_parse_error(text), "the format is version 2, and this release reads version 1");
  }
}

TEST(StateJson, RejectsAnInvalidAlias) {
  const auto get_alias_error = [](const std::string& alias) {
    return get_parse_error(make_file_with_port(R"({"aliases":[)" + alias + "]}"));
  };
  EXPECT_EQ(get_alias_error(R"({"vf":"a","guid":"xyz","assigned":true})"),
            R"(invalid value "xyz" for the key "guid")");
  EXPECT_EQ(get_alias_error(R"({"vf":"a","guid":1,"assigned":true})"),
            "the file is truncated or corrupt");
  EXPECT_EQ(get_alias_error(R"({"guid":"0x1","assigned":true})"),
            "the file is truncated or corrupt");
  EXPECT_EQ(get_alias_error(R"({"vf":"a","guid":"\u001b[2J\u009b","assigned":true})"),
            R"(invalid value "\x1b[2J\xc2\x9b" for the key "guid")");
}

TEST(StateJson, RejectsDeepNesting) {
  EXPECT_THAT(get_parse_error(R"({"version":1,"x":)" + std::string(1'000'000, '[')),
              testing::HasSubstr("nesting depth exceeds the limit of 16"));
}

TEST(StateJson, RejectsTooManyValuesForTheFileSize) {
  std::string text = R"({"version":1,"ports":{},"x":[0)";
  for (int index = 0; index < 250'000; ++index) text += ",0";
  EXPECT_THAT(get_parse_error(text + "]}"), testing::HasSubstr("value count exceeds the limit of"));
}

// The file has more than kMaxTextItems values.
TEST(StateJson, ParsesALargeValidFile) {
  const std::string record = R"({"vf":"a","bytes":")" + std::string(272, '0') + R"("})";
  std::string records = record;
  for (int index = 1; index < 70'000; ++index) records += "," + record;
  const State state =
      parse_state_json(make_file_with_port(R"({"aliases":[],"connections":[)" + records + "]}"));
  EXPECT_EQ(state.at("p").connections.size(), 70'000);
}

TEST(StateJson, EscapesControlCharactersInNames) {
  const State state = parse_state_json(
      R"({"version":1,"ports":{"p\n":{"aliases":[{"vf":"\u001b","guid":"0x1","assigned":true}]}}})");
  EXPECT_EQ(state.at(R"(p\x0a)").aliases.at(0).vf, R"(\x1b)");
}

}  // namespace
}  // namespace madtun
