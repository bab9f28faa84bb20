// Tests SendWorkers over a fake libibumad whose ports are pipes, so each sent MAD is received.
#include "sqp/send_workers.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <infiniband/umad.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>

#include "os/fd.hpp"

namespace {

constexpr uint16_t kAlive = 1, kDead = 2;
constexpr size_t kUmadBufferSize = sizeof(ib_user_mad) + madtun::kMadSize;

std::atomic<bool> is_blocked;  // A send to kDead sets it, and fails once the test has cleared it.
std::atomic<bool> is_device_removed;
thread_local std::array<int, 2> pipe_fds;  // A worker's thread has one port.

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int umad_open_port(const char* /*device*/, int /*number*/) {
  return is_device_removed || pipe2(pipe_fds.data(), O_NONBLOCK) < 0 ? -1 : pipe_fds[0];
}
int umad_close_port(int port) { return close(port) | close(pipe_fds[1]); }
int umad_get_fd(int port) { return port; }
int umad_register2(int /*port*/, umad_reg_attr* /*attributes*/, uint32_t* agent) {
  *agent = 0;
  return 0;
}
int umad_recv(int port, void* umad, int* /*length*/, int /*timeout_ms*/) {
  return read(port, umad, kUmadBufferSize) < 0 ? -errno : 0;
}
int umad_send(int /*port*/, int /*agent*/, void* umad, int /*length*/, int /*timeout_ms*/,
              int /*retries*/) {
  if (be16toh(umad_get_mad_addr(umad)->lid) != kDead) {
    return write(pipe_fds[1], umad, kUmadBufferSize) < 0 ? -errno : 0;
  }
  is_blocked = true;
  is_blocked.notify_all();
  is_blocked.wait(true);
  return -EINVAL;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace madtun {
namespace {

class Workers : public testing::Test {
 protected:
  bool post(uint32_t sender, uint16_t to, uint64_t tid = 0) {
    Mad mad;
    mad.header().mgmt_class = UMAD_CLASS_CM;
    mad.header().tid = Tid(tid);
    return workers_.post({.peer = {.lid = Lid(to), .gid = Gid::make(0, Guid(to))}}, mad, 1s,
                         sender);
  }

  WirePacket wait_for_packet() {
    WirePacket packet;
    while (workers_.poll({&packet, 1}) == 0) {
      if (!wait_for_events(workers_.get_fd(), POLLIN, Clock::now() + 30s))
        throw std::runtime_error("silence");
    }
    return packet;
  }

  SendWorkers workers_{{"fake0"}};
};

TEST_F(Workers, OrderIsPreservedPerSender) {
  constexpr uint32_t kWorkers = 8, kMadsPerWorker = 500;
  for (uint32_t tid = 0; tid < kWorkers * kMadsPerWorker; ++tid)
    ASSERT_TRUE(post(tid % kWorkers, kAlive, tid));
  std::map<uint64_t, uint64_t> received_counts;
  for (uint32_t count = 0; count < kWorkers * kMadsPerWorker; ++count) {
    const WirePacket packet = wait_for_packet();
    const uint64_t tid = packet.mad.header().tid.value();
    ASSERT_FALSE(packet.unsent_by);
    ASSERT_EQ(tid / kWorkers, received_counts[tid % kWorkers]++);
  }
}

TEST_F(Workers, UnreachableNeighbourBlocksOnlyItsSenderOnce) {
  post(1, kDead);
  is_blocked.wait(false);
  size_t queued = 0;
  while (post(1, kDead)) ++queued;
  EXPECT_EQ(queued, SendWorkers::kMaxQueuedBytes / kMadSize);
  post(2, kAlive);
  EXPECT_FALSE(wait_for_packet().unsent_by);

  is_blocked = false;
  is_blocked.notify_all();
  for (size_t count = 0; count <= queued; ++count) ASSERT_EQ(wait_for_packet().unsent_by, 1U);
  post(1, kAlive);
  EXPECT_FALSE(wait_for_packet().unsent_by);
}

TEST_F(Workers, RmppResponseIsReturnedOnlyAfterAddressResolution) {
  Mad response = Mad::make_request(UMAD_CLASS_VENDOR_RANGE2_START, 1, UMAD_METHOD_GET_RESP, 0);
  response.resize(1000);
  response.write_rmpp_header();
  workers_.post({.peer = {.lid = Lid(kDead)}}, response, 0ms, 1);
  is_blocked.wait(false);
  EXPECT_FALSE(workers_.pop_resolved());
  is_blocked = false;
  is_blocked.notify_all();
  EXPECT_EQ(wait_for_packet().unsent_by, 1U);
  EXPECT_FALSE(workers_.pop_resolved());

  workers_.post({.peer = {.lid = Lid(kAlive)}}, response, 0ms, 1);
  EXPECT_TRUE(std::ranges::equal(wait_for_packet().mad.bytes(), response.bytes().first(kMadSize)));
  EXPECT_TRUE(wait_for_events(workers_.get_fd(), POLLIN, Clock::now()));
  EXPECT_EQ(workers_.pop_resolved().value().mad.size(), response.size());
  EXPECT_FALSE(wait_for_events(workers_.get_fd(), POLLIN, Clock::now()));
}

TEST_F(Workers, WorkerRestartsAfterOpenFailure) {
  is_device_removed = true;
  post(1, kAlive);
  EXPECT_EQ(wait_for_packet().unsent_by, 1U);
  is_device_removed = false;
  post(1, kAlive);
  EXPECT_FALSE(wait_for_packet().unsent_by);
}

}  // namespace
}  // namespace madtun
