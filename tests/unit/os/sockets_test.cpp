// Accepting and closing sockets, including when the process cannot start a thread.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <thread>

#include "os/async_closer.hpp"
#include "os/unix_socket.hpp"

namespace madtun {
namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

// While this exists, thread creation fails, because the default stack exceeds the address space.
class NoThreads {
 public:
  NoThreads() {
    pthread_getattr_default_np(&attributes_);
    pthread_attr_getstacksize(&attributes_, &default_stack_size_);
    set_stack_size(size_t{1} << 60);
  }
  ~NoThreads() {
    set_stack_size(default_stack_size_);
    pthread_attr_destroy(&attributes_);
  }

 private:
  void set_stack_size(size_t size) {
    pthread_attr_setstacksize(&attributes_, size);
    pthread_setattr_default_np(&attributes_);
  }

  pthread_attr_t attributes_{};
  size_t default_stack_size_ = 0;
};

int make_socket_with_unread_data() {
  std::array<int, 2> fds{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, fds.data()), 0);
  EXPECT_EQ(write(Fd(fds[1]).get(), "x", 1), 1);
  return fds[0];
}

bool is_open(int fd) { return fcntl(fd, F_GETFD) >= 0; }

TEST(AsyncCloser, SocketStaysOpenUntilThreadCanStart) {
  const int socket = make_socket_with_unread_data();
  AsyncCloser closer;
  {
    const NoThreads no_threads;
    closer.close(Fd(socket));
    EXPECT_EQ(closer.count_pending(), 1U);
    ASSERT_TRUE(is_open(socket));
  }
  for (const auto deadline = steady_clock::now() + 30s; closer.count_pending() != 0;) {
    ASSERT_LT(steady_clock::now(), deadline);
    std::this_thread::yield();
  }
  EXPECT_FALSE(is_open(socket));
}

TEST(AsyncCloser, DestructorDoesNotCloseWithoutThread) {
  const int socket = make_socket_with_unread_data();
  const NoThreads no_threads;
  AsyncCloser().close(Fd(socket));
  EXPECT_EQ(close(socket), 0);
}

TEST(UnixListener, PausesWithoutCapacityAndUnlinksOnDestruction) {
  const std::string path = testing::TempDir() + "madtun-listener-" + std::to_string(getpid());
  std::optional<UnixListener> listener(std::in_place, path, 0600);
  const Fd client = connect_to(path);
  const auto before = steady_clock::now();
  EXPECT_LT(listener->get_resume_time(), before);
  EXPECT_FALSE(listener->accept(false));
  EXPECT_GT(listener->get_resume_time(), before);
  EXPECT_TRUE(listener->accept());
  listener.reset();
  EXPECT_NE(access(path.c_str(), F_OK), 0);
}

}  // namespace
}  // namespace madtun
