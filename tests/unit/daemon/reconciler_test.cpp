#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "daemon/daemon.hpp"

namespace madtun {
namespace {

// A port whose link is down.
class DownWire : public Wire {
 public:
  int get_fd() const override { return idle_event_.get_fd(); }
  int get_event_fd() const override { return idle_port_event_.get_fd(); }
  std::optional<PortEvent> pop_event() override { return PortEvent(); }
  bool claim(const Registration& /*registration*/) override { return true; }
  bool post(const WireAddress& /*address*/, const Mad& /*mad*/, Milliseconds /*timeout*/,
            uint32_t /*sender*/) override {
    return true;
  }
  size_t poll(std::span<WirePacket> /*packets*/) override { return 0; }

 private:
  EventFd idle_event_, idle_port_event_;
};

class ReconcilerTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(directory_.data()), nullptr);
    const auto list_ports = [this] {
      backend_threads_.insert(std::this_thread::get_id());
      return std::vector<HostPort>{{{{"a"}}}, {{{"b"}}}, {{{"broken"}}}};
    };
    const auto open_wire = [this](const HostPort& port) {
      backend_threads_.insert(std::this_thread::get_id());
      if (port.name.device == "broken") throw std::runtime_error("cannot open the device");
      return std::make_unique<DownWire>();
    };
    daemon_.emplace(loop_, write_config({"a"}), PortBackend{list_ports, open_wire});
    daemon_->get_change_queue().set_control_socket_handler([](ClientRole) {});
    backend_threads_.clear();
  }
  void TearDown() override {
    daemon_.reset();
    std::filesystem::remove_all(directory_);
  }

  // Writes a [port] table for each of `devices`, and the VF "blue" on the last. Returns the path.
  std::string write_config(const std::vector<std::string>& devices) {
    std::string text = "runtime_dir = 'run'\nstate_dir = 'state'\n";
    for (const std::string& device : devices) {
      text += "[port." + device + "]\ndevice = '" + device + "'\n";
    }
    text += "[vf.blue]\nguid = 'shared'\nport = '" + devices.back() + "'\n";
    replace_file(directory_ + "/madtun.toml", text);
    return directory_ + "/madtun.toml";
  }

  // Reloads once for each element of `configs`, and runs the loop until the last reload ends.
  void run_reloads(const std::vector<std::vector<std::string>>& configs) {
    Worker& worker = daemon_->get_change_worker();
    for (const auto& devices : configs) {
      worker.post([&] { write_config(devices); });
      daemon_->get_change_queue().reload(nullptr);
    }
    worker.post([&] { worker.run_on_loop([&] { loop_.stop(); }); });
    loop_.run();
  }

  // Returns "DEVICE:VF_COUNT" for each running port.
  std::vector<std::string> describe_ports() const {
    std::vector<std::string> descriptions;
    for (const auto& port : daemon_->get_ports()) {
      descriptions.push_back(port->get_port_name().device + ":" +
                             std::to_string(port->get_router().get_vfs().get_all().size()));
    }
    return descriptions;
  }

  std::string directory_ = testing::TempDir() + "madtun-XXXXXX";
  std::set<std::thread::id> backend_threads_;
  EventLoop loop_;
  std::optional<Daemon> daemon_;
};

TEST_F(ReconcilerTest, NewPortIsListedAndOpenedOffTheRoutingThread) {
  run_reloads({{"a", "b"}});
  EXPECT_THAT(describe_ports(), testing::ElementsAre("a:0", "b:1"));
  EXPECT_THAT(backend_threads_, testing::ElementsAre(testing::Ne(std::this_thread::get_id())));
}

TEST_F(ReconcilerTest, FailureToOpenAPortChangesNothing) {
  run_reloads({{"b", "broken"}});
  EXPECT_THAT(describe_ports(), testing::ElementsAre("a:1"));
  EXPECT_EQ(daemon_->get_config().ports.at(0).name, "a");
}

TEST_F(ReconcilerTest, VfMovedBackToARetiredPortHasASocket) {
  run_reloads({{"b"}, {"a"}});
  EXPECT_THAT(describe_ports(), testing::ElementsAre("a:1"));
  const auto [port, vf] = daemon_->get_vf("blue");
  EXPECT_TRUE(port.get_tunnels().has_socket(vf.id));
  EXPECT_TRUE(std::filesystem::is_socket(get_vf_socket_path(directory_ + "/run", "blue")));
}

}  // namespace
}  // namespace madtun
