// Damage to state.db or its log is detected, and never changes a GUID.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "daemon/state/state_files.hpp"
#include "daemon/state/wal_check.hpp"
#include "os/files.hpp"

namespace madtun {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class StateIntegrityTest : public testing::Test {
 protected:
  // Leaves the files of a killed service: 40 GUIDs, each synced separately, and then connections.
  void SetUp() override {
    ASSERT_NE(mkdtemp(directory_.data()), nullptr);
    database_path_ = directory_ + "/state.db";
    log_path_ = database_path_ + "-wal";
    State empty_state;
    StateFiles files(directory_, empty_state);
    for (uint8_t index = 0; index < 50; ++index) {
      PersistentState& port = expected_[index % 2 == 0 ? "mlx5_0/1" : "mlx5_1/1"];
      port.port = {{"mlx5_" + std::to_string(index % 2)}, Guid(1 + index % 2), "0000:03:00.0"};
      const std::string name = "vf" + std::to_string(index);
      const bool is_alias = index < 40;
      if (is_alias) {
        port.aliases.push_back({name, Guid(0x200 + index)});
      } else {
        port.connections.push_back({name, {0, 1, 0, 0, 0, 0, 0, index}});
      }
      files.apply(port.port->name.to_string(), {make_rows(port)});
      files.write(/*sync=*/is_alias);
    }
  }
  void TearDown() override { std::filesystem::remove_all(directory_); }

  State read_state() const {
    State state;
    const StateFiles files(directory_, state);
    return state;
  }
  void expect_same_identities(const State& state) const {
    ASSERT_EQ(state.size(), expected_.size());
    for (const auto& [key, port] : expected_) {
      EXPECT_EQ(state.at(key).aliases, port.aliases);
      EXPECT_EQ(state.at(key).port, port.port);
    }
  }
  static void flip_bit(const std::string& path, size_t bit_index) {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const auto offset = static_cast<std::streamoff>(bit_index / 8);
    const int byte = file.seekg(offset).get();
    ASSERT_TRUE(file.seekp(offset).put(static_cast<char>(byte ^ 1 << bit_index % 8)));
  }

  std::string directory_ = testing::TempDir() + "madtun-XXXXXX";
  std::string database_path_, log_path_;
  State expected_;
};

TEST_F(StateIntegrityTest, FlippedDatabaseBitIsRefusedOrChangesNothing) {
  std::mt19937 random(1);
  for (const bool has_log : {true, false}) {
    if (!has_log) remove_file(log_path_);
    const State undamaged_state = read_state();
    expect_same_identities(undamaged_state);
    size_t refusal_count = 0;
    for (size_t offset = 0; offset < std::filesystem::file_size(database_path_); ++offset) {
      const size_t bit_index = 8 * offset + random() % 8;
      flip_bit(database_path_, bit_index);
      try {
        ASSERT_EQ(read_state(), undamaged_state) << "bit " << bit_index;
      } catch (const std::runtime_error& error) {
        ASSERT_THAT(error.what(), HasSubstr(database_path_));
        ++refusal_count;
      }
      flip_bit(database_path_, bit_index);
    }
    EXPECT_GT(refusal_count, 500);
  }
}

TEST_F(StateIntegrityTest, FlippedLogBitIsDetectedAndChangesNoGuid) {
  ASSERT_EQ(read_state(), expected_);
  ASSERT_TRUE(is_wal_undamaged(log_path_, 1024));
  std::mt19937 random(1);
  // Every byte of the header and the first frame header, then a sample of the other bytes.
  for (size_t offset = 0; offset < std::filesystem::file_size(log_path_);
       offset += offset < 56 ? 1 : 1 + random() % 200) {
    const size_t bit_index = 8 * offset + random() % 8;
    SCOPED_TRACE(bit_index);
    flip_bit(log_path_, bit_index);
    EXPECT_FALSE(is_wal_undamaged(log_path_, 1024));
    expect_same_identities(read_state());
    flip_bit(log_path_, bit_index);
  }
}

TEST_F(StateIntegrityTest, LogThatEndsInsideAFrameIsNotDamaged) {
  std::filesystem::resize_file(log_path_, std::filesystem::file_size(log_path_) - 100);
  EXPECT_TRUE(is_wal_undamaged(log_path_, 1024));
  expect_same_identities(read_state());
}

// The files are sparse, so only a refusal before reading is quick.
TEST_F(StateIntegrityTest, OversizedFileIsRefusedByName) {
  constexpr size_t kSize = size_t{1} << 36;
  for (const std::string& path : {log_path_, database_path_}) {
    std::filesystem::resize_file(path, kSize);
    const auto throws_size_error =
        ThrowsMessage<std::runtime_error>(HasSubstr(path + " is larger than the limit"));
    EXPECT_THAT([&] { read_state(); }, throws_size_error);
    EXPECT_THAT([&] { read_file(path, kSize - 1); }, throws_size_error);
  }
}

}  // namespace
}  // namespace madtun
