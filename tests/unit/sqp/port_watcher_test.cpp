// Tests PortWatcher over a fake libibumad with one RoCE port, which the test can make unreadable.
#include "sqp/port_watcher.hpp"

#include <gtest/gtest.h>
#include <infiniband/umad.h>
#include <poll.h>

#include <atomic>
#include <cerrno>

namespace {

std::atomic<bool> port_is_readable;

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int umad_get_ca(const char* /*device*/, umad_ca_t* ca) {
  static umad_port_t port{.state = 4, .link_layer = "Ethernet"};
  ca->ports[1] = &port;
  return port_is_readable ? 0 : -EIO;
}
int umad_release_ca(umad_ca_t* /*ca*/) { return 0; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace madtun {
namespace {

Port wait_for_port(PortWatcher& watcher) {
  if (!wait_for_events(watcher.get_fd(), POLLIN, Clock::now() + 30s))
    throw std::runtime_error("no event");
  return watcher.pop_event().value().port;
}

TEST(PortWatcher, RetainsLinkLayerOfFirstSuccessfulRead) {
  port_is_readable = false;
  PortWatcher watcher(HostPort{{{"fake0"}}});
  EXPECT_EQ(watcher.pop_event().value().port.state, LinkState::down);
  for (const bool is_readable : {true, false}) {
    port_is_readable = is_readable;
    const Port port = wait_for_port(watcher);
    EXPECT_EQ(port.is_active(), is_readable);
    EXPECT_TRUE(port.is_roce());
  }
}

}  // namespace
}  // namespace madtun
