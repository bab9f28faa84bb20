// Tests the stock librdmacm on the hooks. The fake service returns each MAD to its sender, so this
// process is both client and server. All tests share one session.
#include <arpa/inet.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <ifaddrs.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_netlink.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "tests/unit/guest/fake_service.hpp"
#include "tests/unit/rdmacm/fake_verbs.hpp"

extern "C" {
int __open_2(const char*, int);
int __open64_2(const char*, int);
int __openat_2(int, const char*, int);
int __openat64_2(int, const char*, int);
int __fxstat(int, int, struct stat*);
}

namespace madtun::rdmacm {
namespace {

using ServiceState = FakeService::State;

constexpr char kDevice[] = "/dev/infiniband/rdma_cm";
constexpr uint32_t kLocalAddress = 0xc000020a;
constexpr uint32_t kInfinibandAddress = 0xc633640a;
constexpr uint32_t kDeviceIndex = 5;
constexpr Duration kWaitTimeout = 20s;
constexpr int kResolveTimeoutMs = 20000;

template <class Condition>
bool wait_until(Condition condition) {
  for (const Time deadline = Clock::now() + kWaitTimeout; Clock::now() < deadline;) {
    if (condition()) return true;
    std::this_thread::sleep_for(1ms);
  }
  return false;
}

bool is_readable(int fd, Duration timeout = {}) {
  return wait_for_events(fd, POLLIN, Clock::now() + timeout);
}

int get_errno(int result) { return result < 0 ? errno : 0; }

struct LocalAddress : sockaddr_in {
  explicit LocalAddress(uint16_t port, uint32_t address = kLocalAddress)
      : sockaddr_in{AF_INET, htons(port), {htonl(address)}} {}
  sockaddr* get() { return reinterpret_cast<sockaddr*>(this); }
};

// Reads the next event, expects it to be of `type`, and returns its id.
rdma_cm_id* expect_event(rdma_event_channel* channel, rdma_cm_event_type type) {
  rdma_cm_event* event = nullptr;
  if (rdma_get_cm_event(channel, &event) != 0) throw_errno("rdma_get_cm_event");
  EXPECT_STREQ(rdma_event_str(event->event), rdma_event_str(type));
  rdma_cm_id* const id = event->id;
  rdma_ack_cm_event(event);
  return id;
}

rdma_cm_id* create_id(rdma_event_channel* channel) {
  rdma_cm_id* id = nullptr;
  if (rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP) != 0) throw_errno("rdma_create_id");
  return id;
}

rdma_cm_id* listen_on_port(rdma_event_channel* channel, uint16_t port) {
  rdma_cm_id* const id = create_id(channel);
  EXPECT_EQ(get_errno(rdma_bind_addr(id, LocalAddress(port).get())), 0);
  EXPECT_EQ(rdma_listen(id, 0), 0);
  return id;
}

rdma_cm_id* start_resolve(rdma_event_channel* channel, uint16_t port = 80,
                          uint32_t address = kLocalAddress) {
  rdma_cm_id* const id = create_id(channel);
  EXPECT_EQ(rdma_resolve_addr(id, nullptr, LocalAddress(port, address).get(), kResolveTimeoutMs),
            0);
  return id;
}

rdma_conn_param make_conn_param() {
  static std::atomic<uint32_t> last_qpn = 0;
  return {.qp_num = ++last_qpn};
}

rdma_cm_id* start_connection(rdma_event_channel* channel, uint16_t port = 80,
                             uint32_t address = kLocalAddress) {
  rdma_cm_id* const id = start_resolve(channel, port, address);
  expect_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
  EXPECT_EQ(rdma_resolve_route(id, kResolveTimeoutMs), 0);
  expect_event(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
  rdma_conn_param parameters = make_conn_param();
  EXPECT_EQ(rdma_connect(id, &parameters), 0);
  return id;
}

// Returns the name and address of each entry that the library adds, which must be the last ones.
std::vector<std::string> list_vf_interfaces() {
  ifaddrs* list = nullptr;
  EXPECT_EQ(getifaddrs(&list), 0);
  std::vector<std::string> entries;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entries.empty() && !std::string_view(entry->ifa_name).starts_with("lo:madtun")) continue;
    EXPECT_EQ(entry->ifa_flags, IFF_UP);
    const in_addr address = reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr;
    entries.push_back(entry->ifa_name + std::string(" ") + inet_ntoa(address));
  }
  freeifaddrs(list);
  return entries;
}

// A thread that waits for one event.
class EventWaiter {
 public:
  explicit EventWaiter(rdma_event_channel* channel) : channel_(channel) {
    pthread_create(&thread_, nullptr, run, this);
    EXPECT_TRUE(wait_until([&] { return is_blocked_in(SYS_recvfrom); }));
  }

  bool is_blocked_in(long syscall_number) const {
    long current = -1;
    std::ifstream("/proc/self/task/" + std::to_string(tid_) + "/syscall") >> current;
    return tid_ != 0 && current == syscall_number;
  }
  pthread_t get_thread() const { return thread_; }
  // Returns the call's errno, or ECANCELED.
  int join() const {
    void* result = nullptr;
    pthread_join(thread_, &result);
    return result == PTHREAD_CANCELED ? ECANCELED : error_;
  }

 private:
  // It writes GET_EVENT directly, because librdmacm leaks the event of a cancelled thread.
  static void* run(void* argument) {
    auto& waiter = *static_cast<EventWaiter*>(argument);
    waiter.command_.response = reinterpret_cast<uintptr_t>(waiter.event_.data());
    const int fd = waiter.channel_->fd;
    waiter.tid_ = gettid();
    waiter.error_ = get_errno(static_cast<int>(write(fd, &waiter.command_, sizeof command_)));
    return nullptr;
  }

  // The kernel's header cannot be included beside librdmacm's.
  struct {
    uint32_t get_event = 12;
    uint16_t in = sizeof(uint64_t), out = sizeof event_;
    uint64_t response = 0;
  } command_;
  std::array<uint8_t, 512> event_{};
  rdma_event_channel* channel_;
  pthread_t thread_{};
  std::atomic<pid_t> tid_ = 0;
  int error_ = 0;
};

class LibrdmacmTest : public testing::Test {
 public:
  static void SetUpTestSuite() {
    ASSERT_NE(mkdtemp(directory.data()), nullptr);
    setenv("MADTUN_SOCKET", (directory + "/socket").c_str(), 1);
    start_service();
  }
  static void TearDownTestSuite() {
    service.reset();
    std::filesystem::remove_all(directory);
  }
  void SetUp() override { ASSERT_TRUE(client != nullptr && server != nullptr); }
  void TearDown() override {
    rdma_destroy_event_channel(client);
    rdma_destroy_event_channel(server);
    EXPECT_TRUE(wait_for_claim_count(0));
  }

  static ServiceState make_default_state() {
    ServiceState state{.port = {{.link_layer = LinkLayer::ethernet, .state = LinkState::active}},
                       .is_loopback = true};
    state.port.gids = {{make_ipv4_gid(kLocalAddress)}};
    state.port.physical = PhysicalPort{kFakeAdapterGuid, 1, {PhysicalGidIndex(3)}};
    state.port.device_index = kDeviceIndex;
    return state;
  }
  static ServiceState make_infiniband_state() {
    ServiceState state{.is_loopback = true};
    state.port.gids = {{Gid::make(kDefaultSubnetPrefix, state.port.guid)}};
    state.port.physical = {kFakeAdapterGuid, 1, {PhysicalGidIndex(1)}, {PhysicalPkeyIndex(2)}};
    state.port.ip_interface = {state.port.pkeys[0], {}, {make_ipv4_gid(kInfinibandAddress)}};
    return state;
  }
  static void set_sockets(const std::vector<std::string>& names) {
    std::string list;
    for (const std::string& name : names)
      list += (list.empty() ? "" : ":") + directory + "/" + name;
    setenv("MADTUN_SOCKET", list.c_str(), 1);
  }
  static void start_service() {
    service = std::make_unique<FakeService>(directory + "/socket", make_default_state());
  }
  static bool wait_for_claim_count(size_t count) {
    return wait_until([&] {
      return service->with_state([&](ServiceState& state) { return state.claims.size() == count; });
    });
  }
  static size_t count_tunnels() {
    return service->with_state([](ServiceState& state) { return state.ends.size(); });
  }
  // Returns the exit status of a child that runs `body`.
  template <class Body>
  static int run_in_child(Body body) {
    std::fflush(stdout);
    const pid_t child = service->with_state([](ServiceState&) { return fork(); });
    if (child == 0) {
      const int status = body();
      std::fflush(stdout);
      _exit(status);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  // Returns the passive id.
  rdma_cm_id* finish_connecting(rdma_cm_id* active) const {
    rdma_cm_id* const passive = expect_event(server, RDMA_CM_EVENT_CONNECT_REQUEST);
    rdma_conn_param parameters = make_conn_param();
    EXPECT_EQ(rdma_accept(passive, &parameters), 0);
    EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_CONNECT_RESPONSE), active);
    EXPECT_EQ(rdma_establish(active), 0);
    EXPECT_EQ(expect_event(server, RDMA_CM_EVENT_ESTABLISHED), passive);
    return passive;
  }
  void disconnect(rdma_cm_id* active, rdma_cm_id* passive) const {
    EXPECT_EQ(rdma_disconnect(active), 0);
    expect_event(server, RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(rdma_destroy_id(passive), 0);
    expect_event(client, RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(rdma_destroy_id(active), 0);
  }

  static inline std::string directory = testing::TempDir() + "madtun-XXXXXX";
  static inline std::unique_ptr<FakeService> service;
  rdma_event_channel* client = rdma_create_event_channel();
  rdma_event_channel* server = rdma_create_event_channel();
};

TEST_F(LibrdmacmTest, ConnectionUsesPhysicalDeviceAndReportsTimewaitExit) {
  rdma_cm_id* const listener = listen_on_port(server, 80);
  rdma_cm_id* const active = start_connection(client);
  rdma_cm_id* const passive = finish_connecting(active);
  EXPECT_NE(passive->verbs, nullptr);
  EXPECT_EQ(rdma_get_dst_port(passive), rdma_get_src_port(active));
  ibv_qp_attr attributes{.qp_state = IBV_QPS_RTR};
  int mask = 0;
  EXPECT_EQ(rdma_init_qp_attr(active, &attributes, &mask), 0);
  EXPECT_EQ(attributes.ah_attr.grh.sgid_index, 3);
  EXPECT_EQ(attributes.path_mtu, IBV_MTU_1024);

  rdma_disconnect(active);
  rdma_disconnect(passive);
  expect_event(client, RDMA_CM_EVENT_DISCONNECTED);
  expect_event(client, RDMA_CM_EVENT_TIMEWAIT_EXIT);
  for (rdma_cm_id* id : {listener, active, passive}) EXPECT_EQ(rdma_destroy_id(id), 0);
}

TEST_F(LibrdmacmTest, SynchronousIdsMigrateAndReportRejection) {
  rdma_cm_id* const listener = listen_on_port(nullptr, 80);
  std::thread server_thread([&] {
    rdma_cm_id* request = nullptr;
    ASSERT_EQ(rdma_get_request(listener, &request), 0);
    EXPECT_NE(request->channel, listener->channel);
    EXPECT_EQ(rdma_reject(request, "no", 3), 0);
    rdma_destroy_id(request);
  });
  rdma_cm_id* const active = start_resolve(nullptr);
  EXPECT_EQ(rdma_resolve_route(active, 1000), 0);
  rdma_conn_param parameters = make_conn_param();
  EXPECT_EQ(get_errno(rdma_connect(active, &parameters)), ECONNREFUSED);
  EXPECT_STREQ(static_cast<const char*>(active->event->param.conn.private_data), "no");
  server_thread.join();
  rdma_destroy_id(active);
  rdma_destroy_id(listener);
}

TEST_F(LibrdmacmTest, ChannelIsReadableOnlyWhileEventIsQueued) {
  const Fd epoll(epoll_create1(0));
  epoll_event epoll_entry{.events = EPOLLIN};
  ASSERT_EQ(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, client->fd, &epoll_entry), 0);
  ASSERT_EQ(fcntl(client->fd, F_SETFL, O_NONBLOCK), 0);
  rdma_cm_event* event = nullptr;
  EXPECT_EQ(get_errno(rdma_get_cm_event(client, &event)), EAGAIN);
  EXPECT_FALSE(is_readable(client->fd));

  rdma_cm_id* const first = start_resolve(client);
  EXPECT_TRUE(is_readable(client->fd, kWaitTimeout));
  EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_ADDR_RESOLVED), first);
  rdma_cm_id* const second = start_resolve(client);
  EXPECT_TRUE(is_readable(client->fd, kWaitTimeout));
  EXPECT_EQ(rdma_resolve_route(first, 1000), 0);
  rdma_destroy_id(first);
  EXPECT_EQ(epoll_wait(epoll.get(), &epoll_entry, 1, 0), 1);
  EXPECT_EQ(rdma_migrate_id(second, server), 0);
  EXPECT_EQ(epoll_wait(epoll.get(), &epoll_entry, 1, 0), 0);
  EXPECT_TRUE(is_readable(server->fd));
  rdma_destroy_id(second);
  EXPECT_FALSE(is_readable(server->fd));

  rdma_cm_id* const rejected_id = start_connection(client);
  EXPECT_TRUE(is_readable(client->fd, kWaitTimeout));
  expect_event(client, RDMA_CM_EVENT_REJECTED);
  EXPECT_FALSE(is_readable(client->fd));
  rdma_destroy_id(rejected_id);
}

// The count exceeds the number of one-byte messages that a socket can hold.
TEST_F(LibrdmacmTest, EachEventWakesEdgeTriggeredEpoll) {
  const Fd epoll(epoll_create1(0));
  epoll_event epoll_entry{.events = EPOLLIN | EPOLLET};
  ASSERT_EQ(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, client->fd, &epoll_entry), 0);
  constexpr int kEventCount = 1000;
  for (int count = 0; count < kEventCount; ++count) {
    start_resolve(client);
    ASSERT_EQ(
        epoll_wait(epoll.get(), &epoll_entry, 1, to_poll_timeout(Clock::now() + kWaitTimeout)), 1);
    ASSERT_EQ(epoll_wait(epoll.get(), &epoll_entry, 1, 0), 0);
  }
  for (int count = 0; count < kEventCount; ++count)
    rdma_destroy_id(expect_event(client, RDMA_CM_EVENT_ADDR_RESOLVED));
  EXPECT_FALSE(is_readable(client->fd));
}

TEST_F(LibrdmacmTest, AbsentNeighborGivesAddrError) {
  LocalAddress destination(80);
  destination.sin_addr.s_addr = htonl(to_ipv4(kAbsentNeighbor));
  rdma_cm_id* const id = create_id(nullptr);
  EXPECT_EQ(get_errno(rdma_resolve_addr(id, nullptr, destination.get(), 1000)), EHOSTUNREACH);
  rdma_destroy_id(id);
}

TEST_F(LibrdmacmTest, RemovedOrReplacedAdapterGivesDeviceRemoval) {
  const auto set_port = [](std::optional<uint32_t> device_index) {
    service->with_state([&](ServiceState& state) {
      state.port = device_index ? make_default_state().port : Port{.is_removed = true};
      state.port.device_index = device_index;
      for (ServiceEnd& end : state.ends) end.schedule_port_update();
    });
  };
  rdma_cm_id* listener = listen_on_port(server, 80);
  set_port(kDeviceIndex + 1);
  EXPECT_EQ(expect_event(server, RDMA_CM_EVENT_DEVICE_REMOVAL), listener);
  EXPECT_EQ(rdma_destroy_id(std::exchange(listener, listen_on_port(server, 80))), 0);

  set_port(std::nullopt);
  EXPECT_EQ(expect_event(server, RDMA_CM_EVENT_DEVICE_REMOVAL), listener);
  EXPECT_EQ(rdma_destroy_id(listener), 0);
  rdma_cm_id* const id = create_id(nullptr);
  EXPECT_EQ(get_errno(rdma_bind_addr(id, LocalAddress(80).get())), ENODEV);
  set_port(kDeviceIndex);
  EXPECT_TRUE(wait_until([&] { return rdma_bind_addr(id, LocalAddress(80).get()) == 0; }));
  rdma_destroy_id(id);
}

TEST_F(LibrdmacmTest, ThreadsSharingChannelReceiveEachRequestOnce) {
  constexpr int kThreadCount = 4, kConnectionsPerThread = 200;
  rdma_cm_id* const listener = listen_on_port(server, 80);
  std::vector<std::thread> threads;
  for (int index = 0; index < kThreadCount; ++index) {
    threads.emplace_back([&] {
      for (int count = 0; count < kConnectionsPerThread; ++count) {
        rdma_destroy_id(expect_event(server, RDMA_CM_EVENT_CONNECT_REQUEST));
      }
    });
    threads.emplace_back([] {
      rdma_event_channel* const channel = rdma_create_event_channel();
      for (int count = 0; count < kConnectionsPerThread; ++count) {
        start_connection(channel);
        rdma_destroy_id(expect_event(channel, RDMA_CM_EVENT_REJECTED));
      }
      rdma_destroy_event_channel(channel);
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_FALSE(is_readable(server->fd));
  rdma_destroy_id(listener);
}

TEST_F(LibrdmacmTest, SignalWithoutSaRestartInterruptsWait) {
  static std::atomic<int> signal_count = 0;
  struct sigaction action{};
  action.sa_handler = [](int) { ++signal_count; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGUSR1, &action, nullptr);
  EventWaiter waiter(client);
  pthread_kill(waiter.get_thread(), SIGUSR1);
  EXPECT_TRUE(wait_until([&] { return signal_count == 1 && waiter.is_blocked_in(SYS_recvfrom); }));
  action.sa_flags = 0;
  sigaction(SIGUSR1, &action, nullptr);
  pthread_kill(waiter.get_thread(), SIGUSR1);
  EXPECT_EQ(waiter.join(), EINTR);
}

TEST_F(LibrdmacmTest, WaitContinuesAfterChannelCloseAndIsCancellable) {
  EventWaiter open_channel_waiter(client), closed_channel_waiter(server);
  rdma_destroy_event_channel(std::exchange(server, rdma_create_event_channel()));
  EXPECT_TRUE(wait_until([&] { return closed_channel_waiter.is_blocked_in(SYS_futex); }));
  for (const EventWaiter* waiter : {&open_channel_waiter, &closed_channel_waiter}) {
    pthread_cancel(waiter->get_thread());
    EXPECT_EQ(waiter->join(), ECANCELED);
  }
  rdma_destroy_id(expect_event(start_resolve(client)->channel, RDMA_CM_EVENT_ADDR_RESOLVED));
}

TEST_F(LibrdmacmTest, EveryOpenVariantReturnsCharacterDevice) {
  for (const int fd : {open(kDevice, O_RDWR), open64(kDevice, O_RDWR), __open_2(kDevice, O_RDWR),
                       __open64_2(kDevice, O_RDWR), openat(AT_FDCWD, kDevice, O_RDWR),
                       openat64(AT_FDCWD, kDevice, O_RDWR), __openat_2(AT_FDCWD, kDevice, O_RDWR),
                       __openat64_2(AT_FDCWD, kDevice, O_RDWR)}) {
    struct stat status{}, old_status{};
    struct stat64 large_status{};
    EXPECT_TRUE(fstat(fd, &status) == 0 && S_ISCHR(status.st_mode));
    EXPECT_TRUE(fstat64(fd, &large_status) == 0 && S_ISCHR(large_status.st_mode));
    EXPECT_TRUE(__fxstat(1, fd, &old_status) == 0 && S_ISCHR(old_status.st_mode));
    EXPECT_EQ(get_errno(static_cast<int>(write(fd, "x", 1))), EINVAL);
    EXPECT_EQ(close(fd), 0);
  }
}

TEST_F(LibrdmacmTest, ChannelClosesWithLastDescriptorAndNumberIsReusable) {
  rdma_cm_id* const listener = listen_on_port(server, 80);
  const int original = server->fd;
  const Fd dev_null(open("/dev/null", O_WRONLY));
  const std::array duplicates{dup(original), fcntl(original, F_DUPFD_CLOEXEC, 100),
                              dup3(original, 200, 0)};
  EXPECT_EQ(dup2(dev_null.get(), original), original);
  EXPECT_EQ(write(original, "x", 1), 1);
  close(duplicates[0]);
  close_range(duplicates[1], duplicates[1], 0);
  server->fd = duplicates[2];
  rdma_cm_id* const active = start_connection(client);
  disconnect(active, finish_connecting(active));

  closefrom(duplicates[2]);
  EXPECT_TRUE(wait_for_claim_count(0));
  EXPECT_EQ(get_errno(rdma_destroy_id(listener)), EBADF);
  server->fd = original;
}

TEST_F(LibrdmacmTest, ChardevQueryIsBlockedOnlyForRdmaCm) {
  struct {
    nlmsghdr header{sizeof(*this), RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET_CHARDEV)};
    nlattr attribute{12, RDMA_NLDEV_ATTR_CHARDEV_TYPE};
    char type[8] = "rdma_cm";
  } query;
  sockaddr_nl kernel{AF_NETLINK};
  iovec buffer{&query, sizeof query};
  const msghdr message{&kernel, sizeof kernel, &buffer, 1};
  EXPECT_EQ(get_errno(static_cast<int>(sendmsg(-1, &message, 0))), EOPNOTSUPP);
  std::strcpy(query.type, "uverbs");
  EXPECT_EQ(get_errno(static_cast<int>(sendmsg(-1, &message, 0))), EBADF);
}

TEST_F(LibrdmacmTest, ForkedChildOpensNewTunnelAndParentIsUnaffected) {
  rdma_cm_id* const listener = listen_on_port(server, 80);
  rdma_cm_id* const active = start_connection(client);
  EXPECT_EQ(run_in_child([&] { return get_errno(rdma_destroy_id(listener)); }), EINVAL);
  EXPECT_EQ(run_in_child([] {
              return get_errno(rdma_bind_addr(create_id(nullptr), LocalAddress(80).get()));
            }),
            EADDRINUSE);
  EXPECT_TRUE(wait_until([] { return count_tunnels() == 1; }));

  // The child of a vfork shares its parent's memory.
  alignas(16) static std::array<char, 1 << 16> stack;
  const pid_t child = clone([](void* fd) { return close(*static_cast<int*>(fd)); }, stack.end(),
                            CLONE_VM | CLONE_VFORK | SIGCHLD, &server->fd);
  EXPECT_EQ(waitpid(child, nullptr, 0), child);
  disconnect(active, finish_connecting(active));
  rdma_destroy_id(listener);
}

TEST_F(LibrdmacmTest, OpenWithoutServiceOrPermissionFailsWithEnodev) {
  ServiceState state_without_rdma_cm = make_default_state();
  state_without_rdma_cm.port.physical.reset();
  const FakeService other_service(directory + "/no-rdma-cm", std::move(state_without_rdma_cm));
  for (const char* socket : {"/no-rdma-cm", "/none"}) {
    const std::string path = directory + socket;
    EXPECT_EQ(run_in_child([&] {
                setenv("MADTUN_SOCKET", path.c_str(), 1);
                return rdma_create_event_channel() == nullptr ? errno : 0;
              }),
              ENODEV);
  }
}

TEST_F(LibrdmacmTest, ProcessUsesEachReachableVfAndAttachesToLateOne) {
  EXPECT_EQ(run_in_child([&] {
              ServiceState state_without_rdma_cm = make_default_state();
              state_without_rdma_cm.port.physical.reset();
              const FakeService plain_service(directory + "/plain",
                                              std::move(state_without_rdma_cm));
              const FakeService roce_service(directory + "/roce", make_default_state());
              set_sockets({"late", "plain", "roce"});
              client = rdma_create_event_channel();
              server = rdma_create_event_channel();
              rdma_cm_id* const listener = create_id(server);
              EXPECT_EQ(rdma_bind_addr(listener, LocalAddress(80, INADDR_ANY).get()), 0);
              EXPECT_EQ(rdma_listen(listener, 0), 0);
              finish_connecting(start_connection(client));

              const FakeService late_service(directory + "/late", make_infiniband_state());
              EXPECT_TRUE(wait_until([] { return list_vf_interfaces().size() == 2; }));
              rdma_cm_id* const passive =
                  finish_connecting(start_connection(client, 80, kInfinibandAddress));
              ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT};
              int mask = 0;
              EXPECT_EQ(rdma_init_qp_attr(passive, &attributes, &mask), 0);
              EXPECT_EQ(attributes.pkey_index, 2);
              return HasFailure();
            }),
            0);
}

TEST_F(LibrdmacmTest, AddressResolutionContinuesAfterServiceRestart) {
  EXPECT_EQ(run_in_child([&] {
              auto own_service =
                  std::make_unique<FakeService>(directory + "/restarted", make_infiniband_state());
              set_sockets({"restarted"});
              client = rdma_create_event_channel();
              own_service->with_state([](ServiceState& state) { state.is_stalled = true; });
              rdma_cm_id* const id = start_resolve(client, 80, kInfinibandAddress);
              own_service.reset();
              own_service =
                  std::make_unique<FakeService>(directory + "/restarted", make_infiniband_state());
              EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_ADDR_RESOLVED), id);
              EXPECT_EQ(std::bit_cast<Gid>(id->route.addr.addr.ibaddr.dgid),
                        make_infiniband_state().port.gids[0].gid);
              return HasFailure();
            }),
            0);
}

TEST_F(LibrdmacmTest, GetifaddrsAppendsAddressesOfReachableVfs) {
  EXPECT_EQ(list_vf_interfaces(), std::vector<std::string>{"lo:madtun0 192.0.2.10"});
  ServiceState state = make_infiniband_state();
  state.port.ip_interface.addresses.push_back(make_ipv4_gid(INADDR_LOOPBACK));  // Already listed.
  const FakeService other_service(directory + "/listed", std::move(state));
  const FakeService stalled_service(directory + "/stalled", {.is_stalled = true});
  EXPECT_EQ(run_in_child([] {  // The child has no session.
              set_sockets({"none", "socket", "listed", "stalled"});
              EXPECT_EQ(
                  list_vf_interfaces(),
                  (std::vector<std::string>{"lo:madtun1 192.0.2.10", "lo:madtun2 198.51.100.10"}));
              unsetenv("MADTUN_SOCKET");
              EXPECT_TRUE(list_vf_interfaces().empty());
              return HasFailure();
            }),
            0);
}

TEST_F(LibrdmacmTest, ConnectIsBlockedOnlyForIbacm) {
  const auto connect_to_path = [](const char* path) {
    sockaddr_un address{AF_UNIX};
    std::strcpy(address.sun_path, path);
    return get_errno(connect(-1, reinterpret_cast<sockaddr*>(&address), sizeof address));
  };
  EXPECT_EQ(connect_to_path("/run/ibacm.sock"), ECONNREFUSED);
  EXPECT_EQ(connect_to_path("/run/other.sock"), EBADF);
}

TEST_F(LibrdmacmTest, ConnectionsAndListenersSurviveServiceRestart) {
  rdma_cm_id* const listener = listen_on_port(server, 80);
  rdma_cm_id* const existing_id = start_connection(client);
  rdma_cm_id* const accepted = finish_connecting(existing_id);
  service.reset();
  rdma_cm_id* const deferred_id = start_connection(client);
  start_service();
  EXPECT_TRUE(wait_for_claim_count(1));
  disconnect(deferred_id, finish_connecting(deferred_id));
  disconnect(existing_id, accepted);
  rdma_destroy_id(listener);
}

// The timeout fields of the modified REQ make its REP time out after 17 ms.
TEST_F(LibrdmacmTest, TimersArePausedWhileServiceIsDown) {
  rdma_cm_id* const listener = listen_on_port(server, 80);
  service->with_state([](ServiceState& state) { state.is_loopback = false; });
  rdma_cm_id* const active = start_connection(client);
  ASSERT_TRUE(wait_until([] {
    return service->with_state([](ServiceState& state) {
      if (state.received.empty()) return false;
      CmReq::LocalCmResponseTimeout::set(state.received[0].mad.view<CmReq>(), 12);
      CmReq::MaxCmRetries::set(state.received[0].mad.view<CmReq>(), 0);
      state.ends.back().post(state.received[0].address, state.received[0].mad);
      return true;
    });
  }));
  rdma_cm_id* const passive = expect_event(server, RDMA_CM_EVENT_CONNECT_REQUEST);
  service.reset();
  rdma_destroy_id(listen_on_port(server, 81));  // The claim detects the closed tunnel.
  rdma_conn_param parameters = make_conn_param();
  EXPECT_EQ(rdma_accept(passive, &parameters), 0);
  EXPECT_FALSE(is_readable(server->fd, 300ms));
  ServiceState non_loopback_state = make_default_state();
  non_loopback_state.is_loopback = false;
  service = std::make_unique<FakeService>(directory + "/socket", std::move(non_loopback_state));
  expect_event(server, RDMA_CM_EVENT_UNREACHABLE);
  service->with_state([](ServiceState& state) { state.is_loopback = true; });
  for (rdma_cm_id* id : {listener, active, passive}) rdma_destroy_id(id);
}

}  // namespace
}  // namespace madtun::rdmacm
