#include "daemon/state/state_store.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <random>

namespace madtun {
namespace {

namespace fs = std::filesystem;
using StoredAlias = PersistentState::Alias;

PersistentState::Connection make_connection(uint16_t wire_id, uint8_t state = 1) {
  return {"blue", {0, state, 0, 0, 0, 0, uint8_t(wire_id >> 8), uint8_t(wire_id)}};
}

PersistentState sort_records(PersistentState state) {
  std::ranges::sort(state.aliases);
  std::ranges::sort(state.requests);
  std::ranges::sort(state.connections);
  return state;
}

class StateStoreTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(directory_.data()), nullptr);
    lock_.emplace(directory_, 0700);
  }
  void TearDown() override {
    store_.reset();
    fs::remove_all(directory_);
  }

  void restart_store(const PersistentState& state = {}) {
    store_.reset();
    store_.emplace(loop_, directory_, *lock_);
    store_->open_port("p", state, [](uint64_t) {});
  }
  // Returns the state that a startup would load now.
  PersistentState read_from_disk(const std::string& port = "p") const {
    State state;
    const StateFiles files(directory_, state);
    return sort_records(state[port]);
  }

  // SQLite receives the path as a URI, in which these characters are reserved.
  std::string directory_ = testing::TempDir() + "madtun ?#%41-XXXXXX";
  std::optional<DirectoryLock> lock_;
  EventLoop loop_;
  std::optional<StateStore> store_;
};

// Each step models one call to a router, and starts when the previous step is synced.
TEST_F(StateStoreTest, ConfirmedRandomChangesAreOnDisk) {
  std::mt19937 random(1);
  std::map<uint16_t, PersistentState::Connection> connections;
  std::set<PersistentState::Request> requests;
  StoredAlias alias{"blue", Guid(1), StoredAlias::Origin::generated, 7};
  uint64_t awaited_serial = 0;
  int step_count = 0;
  const auto get_expected_state = [&] {
    PersistentState state{{alias}, {requests.begin(), requests.end()}};
    for (const auto& [id, connection] : connections) state.connections.push_back(connection);
    return sort_records(state);
  };
  const auto make_random_change = [&] {
    const auto id = static_cast<uint8_t>(random() % 12);
    const PersistentState::Request request{id % 2 == 0 ? "red" : "blue", {uint8_t(id / 2)}};
    const auto version = make_connection(id, static_cast<uint8_t>(random() % 3));
    switch (random() % 4) {
      case 0:
        store_->store_record("p", connections[id] = version);
        return;
      case 1:
        connections.erase(id);
        return store_->erase_record("p", version);
      case 2:
        requests.insert(request);
        store_->store_record("p", request);
        return;
      default:
        requests.erase(request);
        return store_->erase_record("p", request);
    }
  };
  store_.emplace(loop_, directory_, *lock_);
  store_->open_port("p", get_expected_state(), [&](uint64_t serial) {
    EXPECT_GE(serial, awaited_serial);
    EXPECT_EQ(read_from_disk(), get_expected_state()) << step_count;
    for (int count = 0; count < 40; ++count) make_random_change();
    if (++step_count == 25) return loop_.stop();  // The destructor writes the last changes.
    store_->erase_record("p", alias);
    alias.guid = Guid(random());
    awaited_serial = store_->store_record("p", alias);
  });
  loop_.run();
  store_.reset();
  EXPECT_EQ(read_from_disk(), get_expected_state());
}

// The loop does not run, so no batch is submitted, as when the writer is blocked.
TEST_F(StateStoreTest, PendingChangesAreBoundedByTheRecordCount) {
  restart_store({.connections = {make_connection(0)}});
  for (uint16_t id = 1; id <= 5000; ++id) {
    store_->store_record("p", make_connection(id, 1));
    store_->store_record("p", make_connection(id, 2));
    store_->erase_record("p", make_connection(static_cast<uint16_t>(id - 1)));
  }
  EXPECT_EQ(store_->count_pending_changes(), 2);
  store_.reset();
  EXPECT_EQ(read_from_disk(), PersistentState{.connections = {make_connection(5000, 2)}});
}

TEST_F(StateStoreTest, OpeningAPortReplacesItsRecordsAndNoOthers) {
  const PersistentState before{
      .connections = {make_connection(1), make_connection(2), make_connection(3)}};
  const PersistentState after{
      .connections = {make_connection(2), make_connection(3, 4), make_connection(4)}};
  restart_store(before);
  store_->open_port("other", before, [](uint64_t) {});
  restart_store(sort_records(after));
  EXPECT_EQ(store_->get_unopened(), (State{{"other", before}}));
  store_->close_port("p");
  store_->erase_record("p", make_connection(2));
  store_.reset();
  EXPECT_EQ(read_from_disk(), sort_records(after));
  EXPECT_EQ(read_from_disk("other"), before);
}

TEST_F(StateStoreTest, ARestartThatChangesNothingWritesNothing) {
  const PersistentState state{.connections = {make_connection(1), make_connection(2)}};
  restart_store(state);
  store_.reset();
  const std::string path = directory_ + "/state.db";
  const auto old_mtime = fs::last_write_time(path) - 1h;
  fs::last_write_time(path, old_mtime);
  restart_store(state);
  store_.reset();
  EXPECT_EQ(fs::last_write_time(path), old_mtime);
  EXPECT_FALSE(fs::exists(path + "-wal"));
}

TEST_F(StateStoreTest, AStartThatOpensNoPortMigratesNothing) {
  replace_file(directory_ + "/state.json", R"({"version":1,"ports":{}})");
  store_.emplace(loop_, directory_, *lock_);
  store_.reset();
  EXPECT_TRUE(fs::exists(directory_ + "/state.json"));
  EXPECT_FALSE(fs::exists(directory_ + "/state.db"));
}

TEST_F(StateStoreTest, StateJsonBesideStateDbChangesNoRecord) {
  const PersistentState state{.connections = {make_connection(1)}};
  restart_store(state);
  store_.reset();
  replace_file(directory_ + "/state.json", R"({"version":1,"ports":{"p":{"aliases":[]}}})");
  store_.emplace(loop_, directory_, *lock_);
  store_->open_port("other", {}, [](uint64_t) {});
  store_.reset();
  EXPECT_EQ(read_from_disk(), state);
  EXPECT_FALSE(fs::exists(directory_ + "/state.json"));
}

}  // namespace
}  // namespace madtun
