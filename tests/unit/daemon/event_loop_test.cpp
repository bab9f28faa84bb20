#include "daemon/runtime/event_loop.hpp"

#include <gtest/gtest.h>

#include "os/fd.hpp"

namespace madtun {
namespace {

TEST(EventLoop, PollSourceDoesNotStarveAReadableDescriptor) {
  EventLoop loop;
  const EventFd ready_event;
  int poll_count = 0, read_count = 0;
  const EventLoop::Source io_source =
      loop.add_io_source(ready_event.get_fd(), [&] { ++read_count; });
  EventLoop::Source poll_source = loop.add_poll_source([&] {
    ready_event.raise();
    if (++poll_count == 100) loop.stop();
  });
  poll_source.set_enabled(true);
  loop.run();
  EXPECT_NEAR(read_count, poll_count, 10);
}

}  // namespace
}  // namespace madtun
