// Tests libmadtun-umad.so through its C API. The library keeps one tunnel for the lifetime of the
// process, so each test loads a separate copy.
#include <dlfcn.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <infiniband/umad.h>
#include <sys/epoll.h>
#include <sys/wait.h>

#include <filesystem>

#include "tests/unit/guest/fake_service.hpp"
#include "tests/unit/guest/mad_constants.hpp"

#define UMAD(name) reinterpret_cast<decltype(&umad_##name)>(dlsym(library, "umad_" #name))

namespace madtun {
namespace {

using State = FakeService::State;

constexpr int kTimeoutMs = 20'000;

struct TransportConfig {
  const char* name;
  std::vector<std::pair<const char*, const char*>> environment;  // Selects the transport.
};

void PrintTo(const TransportConfig& transport, std::ostream* out) { *out << transport.name; }

struct Message {
  MadHeader& get_header() { return *reinterpret_cast<MadHeader*>(data.data()); }
  ib_user_mad& get_umad() { return *reinterpret_cast<ib_user_mad*>(umad_bytes.data()); }

  alignas(ib_user_mad) Octets<sizeof(ib_user_mad)> umad_bytes{};
  Octets<4096> data{};
  int length = kMadSize;
};

template <class Condition>
bool wait_until(Condition condition) {
  const Time deadline = Clock::now() + Milliseconds(kTimeoutMs);
  for (; !condition(); std::this_thread::sleep_for(1ms)) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

bool wait_until_readable(int fd, int timeout_ms) {
  return wait_for_events(fd, POLLIN, Clock::now() + Milliseconds(timeout_ms));
}

class UmadLibraryTest : public testing::TestWithParam<TransportConfig> {
 public:
  void SetUp() override {
    ASSERT_NE(mkdtemp(directory.data()), nullptr);
    setenv("MADTUN_SOCKET", (directory + "/socket").c_str(), 1);
    for (const auto& [name, value] : GetParam().environment) setenv(name, value, 1);
    start_service();
    library = load_library_copy("library.so");
    ASSERT_NE(library, nullptr) << dlerror();
    port = UMAD(open_port)(nullptr, 0);
    ASSERT_EQ(UMAD(register)(port, kSa, 2, 1, nullptr), 0);
  }
  void TearDown() override {
    if (library != nullptr) UMAD(close_port)(port);
    service.reset();
    for (const auto& [name, value] : GetParam().environment) unsetenv(name);
    std::filesystem::remove_all(directory);
  }

  void* load_library_copy(const std::string& name) const {
    std::filesystem::copy_file(MADTUN_GUEST_LIBRARY, directory + "/" + name);
    return dlopen((directory + "/" + name).c_str(), RTLD_NOW);
  }
  void start_service() { service = std::make_unique<FakeService>(directory + "/socket"); }
  template <class Condition>
  bool wait_for_service_state(Condition condition) {
    return wait_until([&] { return service->with_state(condition); });
  }
  bool wait_for_received_count(size_t count) {
    return wait_for_service_state([&](State& state) { return state.received.size() == count; });
  }
  void inject_set_request() const {
    service->with_state(
        [](State& state) { state.ends.back().post({}, Mad::make_request(kSa, 2, kSet, 1)); });
  }

  int send(uint8_t method, uint32_t tid, int timeout_ms = kTimeoutMs, int retries = 0) const {
    Message message;
    message.get_header() = Mad::make_request(kSa, 2, method, 0x11).header();
    message.get_header().tid = Tid(tid);
    return UMAD(send)(port, 0, &message, kMadSize, timeout_ms, retries);
  }
  int receive(Message& message, int timeout_ms = kTimeoutMs) const {
    return UMAD(recv)(port, &message, &message.length, timeout_ms);
  }
  bool run_round_trip(uint32_t tid) const {
    Message reply;
    return send(kGet, tid) == 0 && receive(reply) == 0 && reply.get_umad().status == 0 &&
           get_low_half(reply.get_header().tid) == tid;
  }
  int listen_for_set() const {
    long methods[16 / sizeof(long)] = {1 << kSet};
    return UMAD(register)(port, kSa, 2, 0, methods);
  }
  umad_port_t get_port_data() const {
    umad_port_t data{};
    EXPECT_EQ(UMAD(get_port)(nullptr, 0, &data), 0);
    UMAD(release_port)(&data);
    return data;
  }
  template <class Body>
  bool evaluate_in_child(Body body) {
    const pid_t child = service->with_state([](State&) { return fork(); });
    if (child == 0) _exit(body() ? 0 : 1);
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
  }

  std::string directory = testing::TempDir() + "madtun-XXXXXX";
  std::unique_ptr<FakeService> service;
  void* library = nullptr;
  int port = -1;
};

INSTANTIATE_TEST_SUITE_P(Transports, UmadLibraryTest,
                         testing::Values(TransportConfig{"SharedMemory", {}},
                                         TransportConfig{"Stream",
                                                         {{"MADTUN_TRANSPORT", "stream"}}}),
                         testing::PrintToStringParamName());

TEST_P(UmadLibraryTest, PortDataReflectsVfAfterPortUpdate) {
  EXPECT_EQ(be64toh(get_port_data().port_guid), 0xaa01U);
  EXPECT_EQ(get_port_data().base_lid, 7U);
  service->with_state([](State& state) {
    state.port.lid = Lid(9);
    state.port.pkeys.emplace_back(0x7fff);
    state.ends.back().schedule_port_update();
  });
  ASSERT_TRUE(wait_until([&] { return get_port_data().base_lid == 9; }));
  umad_ca_t adapter{};
  ASSERT_EQ(UMAD(get_ca)("madtun0", &adapter), 0);
  ASSERT_EQ(adapter.ports[1]->pkeys_size, 2U);
  EXPECT_EQ(adapter.ports[1]->pkeys[1], 0x7fff);
  UMAD(release_ca)(&adapter);
}

TEST_P(UmadLibraryTest, ErrorsMatchLibibumadConventions) {
  const auto pair_with_errno = [](int result) { return std::pair(result, errno); };
  Message message;
  EXPECT_EQ(pair_with_errno(receive(message, 0)), std::pair(-EAGAIN, EAGAIN));
  EXPECT_EQ(pair_with_errno(receive(message, 5)), std::pair(-ETIMEDOUT, ETIMEDOUT));
  EXPECT_EQ(pair_with_errno(send(kSet, 1)), std::pair(0, 0));
  EXPECT_EQ(pair_with_errno(send(kSet, 1)), std::pair(-EIO, EINVAL));
  EXPECT_EQ(pair_with_errno(UMAD(unregister)(port, 9)), std::pair(-1, EINVAL));
  EXPECT_EQ(UMAD(poll)(port, 0), -ETIMEDOUT);
  EXPECT_EQ(UMAD(open_port)("mlx5_0", 1), -ENODEV);
  EXPECT_EQ(UMAD(open_port)("madtun0", 2), -EINVAL);
  service->with_state([](State& state) { state.should_accept_listen = false; });
  EXPECT_EQ(listen_for_set(), -EPERM);
  ASSERT_EQ(send(kGet, 2), 0);
  errno = EDOM;
  EXPECT_EQ(pair_with_errno(receive(message)), std::pair(0, 0));
}

TEST_P(UmadLibraryTest, MissingServiceGivesNoDeviceAndNoOutput) {
  UMAD(close_port)(std::exchange(port, -1));
  service.reset();
  library = load_library_copy("second.so");
  testing::internal::CaptureStderr();
  char names[1][UMAD_CA_NAME_LEN];
  EXPECT_EQ(UMAD(get_cas_names)(names, 1), 0);
  EXPECT_EQ(UMAD(open_port)(nullptr, 0), -ENODEV);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST_P(UmadLibraryTest, ResponseLargerThanBufferStaysQueued) {
  ASSERT_EQ(send(kSet, 1), 0);
  ASSERT_TRUE(wait_for_received_count(1));
  service->with_state([](State& state) {
    Mad& mad = state.received[0].mad;
    mad.convert_to_response(Status::ok);
    mad.resize(3000);
    mad.write_rmpp_header();
    mad.writable_bytes().back() = 0x5a;
    state.ends.back().post({}, mad);
  });
  Message reply;
  ASSERT_EQ(receive(reply), -ENOSPC);
  EXPECT_EQ(reply.length, 3000);
  EXPECT_EQ(get_low_half(reply.get_header().tid), 1U);
  EXPECT_EQ(reply.data[2999], 0);
  EXPECT_TRUE(wait_until_readable(port, kTimeoutMs));
  ASSERT_EQ(receive(reply, 0), 0);
  EXPECT_EQ(reply.data[2999], 0x5a);
}

TEST_P(UmadLibraryTest, DescriptorIsReadableAfterResponseOrTimeout) {
  const int fd = UMAD(get_fd)(port);
  const EpollSet epoll;
  epoll.add(fd);
  for (const uint8_t method : {kGet, kSet, kGet}) {
    ASSERT_EQ(method == kGet ? send(kGet, 1) : send(kSet, 1, 5, 2), 0);
    epoll_event event{};
    EXPECT_EQ(epoll_wait(epoll.get_fd(), &event, 1, kTimeoutMs), 1);
    EXPECT_TRUE(wait_until_readable(fd, 0));
    Message message;
    ASSERT_EQ(receive(message, 0), 0);
    EXPECT_EQ(UMAD(status)(&message), method == kGet ? 0 : ETIMEDOUT);
    EXPECT_FALSE(wait_until_readable(fd, 0));
    EXPECT_EQ(epoll_wait(epoll.get_fd(), &event, 1, 0), 0);
  }
  EXPECT_TRUE(wait_for_received_count(3));
}

TEST_P(UmadLibraryTest, PortIdIsPollableBetweenBlockingReads) {
  for (uint32_t tid = 0; tid < 50; ++tid) {
    ASSERT_TRUE(run_round_trip(tid));
    ASSERT_EQ(send(kGet, tid), 0);
    ASSERT_TRUE(wait_until_readable(port, kTimeoutMs));
    Message reply;
    ASSERT_EQ(receive(reply, 0), 0);
  }
}

TEST_P(UmadLibraryTest, ThreadsSharingPortReceiveEachResponseOnce) {
  constexpr uint32_t kThreadCount = 4, kRequestsPerThread = 500;
  std::array<int, kThreadCount * kRequestsPerThread> response_counts{};
  std::array<std::thread, kThreadCount> threads;
  for (uint32_t thread_index = 0; thread_index < kThreadCount; ++thread_index) {
    threads[thread_index] = std::thread([&, thread_index] {
      for (uint32_t count = 0; count < kRequestsPerThread; ++count) {
        Message reply;
        ASSERT_EQ(send(kGet, thread_index * kRequestsPerThread + count), 0);
        ASSERT_EQ(receive(reply), 0);
        ASSERT_EQ(reply.get_umad().status, 0U);
        ++response_counts.at(get_low_half(reply.get_header().tid));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(std::count(response_counts.begin(), response_counts.end(), 1),
            std::ssize(response_counts));
}

struct Reader {
  UmadLibraryTest* test;
  int timeout_ms;
  Message message;
  EventFd started;
  bool is_cleaned_up = false;
};

void* read_forever(void* argument) {
  auto* const reader = static_cast<Reader*>(argument);
  pthread_cleanup_push([](void* flag) { *static_cast<bool*>(flag) = true; },
                       &reader->is_cleaned_up);
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
  reader->started.raise();
  pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, nullptr);
  for (;;) reader->test->receive(reader->message, reader->timeout_ms);
  pthread_cleanup_pop(0);
}

TEST_P(UmadLibraryTest, BlockingAndNonblockingReadsAreCancellable) {
  for (const int timeout_ms : {-1, 0}) {
    Reader reader{this, timeout_ms};
    pthread_t thread{};
    ASSERT_EQ(pthread_create(&thread, nullptr, read_forever, &reader), 0);
    EXPECT_TRUE(wait_until_readable(reader.started.get_fd(), kTimeoutMs));
    // After the reader has consumed this timeout, it is inside its loop.
    EXPECT_EQ(send(kSet, 1, 1), 0);
    EXPECT_TRUE(wait_until([&] { return send(kSet, 1, 0) == 0; }));
    EXPECT_TRUE(wait_until([&] { return UMAD(poll)(port, 0) == -ETIMEDOUT; }));
    pthread_cancel(thread);
    void* result = nullptr;
    pthread_join(thread, &result);
    EXPECT_EQ(result, PTHREAD_CANCELED);
    EXPECT_TRUE(reader.is_cleaned_up);
    EXPECT_TRUE(run_round_trip(2));
  }
}

TEST_P(UmadLibraryTest, SendsDuringServiceStallAreDeliveredInOrder) {
  constexpr uint32_t kCount = 5000;
  service->with_state([](State& state) { state.is_stalled = true; });
  for (uint32_t tid = 0; tid < kCount; ++tid) ASSERT_EQ(send(kSet, tid, 0), 0);
  service->with_state([](State& state) { state.is_stalled = false; });
  ASSERT_TRUE(wait_for_received_count(kCount));
  service->with_state([](State& state) {
    for (uint32_t tid = 0; tid < kCount; ++tid) {
      ASSERT_EQ(get_low_half(state.received[tid].mad.header().tid), tid);
    }
  });
}

TEST_P(UmadLibraryTest, ReconnectRestoresListenersAndDeferredSends) {
  ASSERT_EQ(listen_for_set(), 1);
  service.reset();
  ASSERT_TRUE(wait_until([&] { return get_port_data().state == 1; }));
  ASSERT_EQ(send(kGet, 1), 0);
  start_service();
  ASSERT_TRUE(wait_for_service_state([](State& state) { return state.registrations.size() == 1; }));
  Message message;
  ASSERT_EQ(receive(message), 0);
  EXPECT_EQ(message.get_umad().status, 0U);
  EXPECT_EQ(get_port_data().state, 4U);
  inject_set_request();
  EXPECT_EQ(receive(message), 1);
  EXPECT_EQ(UMAD(unregister)(port, 1), 0);
  EXPECT_TRUE(wait_for_service_state([](State& state) { return state.registrations.empty(); }));
}

TEST_P(UmadLibraryTest, ListenerRefusedAfterReconnectIsRetried) {
  ASSERT_EQ(listen_for_set(), 1);
  service->with_state([](State& state) {
    state.should_accept_listen = false;
    state.ends.clear();
  });
  ASSERT_TRUE(wait_for_service_state([](State& state) { return state.refusal_count != 0; }));
  service->with_state([](State& state) {
    state.should_accept_listen = true;
    state.registrations.clear();
  });
  EXPECT_TRUE(wait_for_service_state([](State& state) { return state.registrations.size() == 1; }));
}

TEST_P(UmadLibraryTest, ForkedChildOpensNewTunnelWithEmptyQueue) {
  ASSERT_EQ(send(kSet, 1), 0);
  ASSERT_EQ(send(kGet, 2), 0);
  ASSERT_TRUE(wait_until_readable(port, kTimeoutMs));
  EXPECT_TRUE(
      evaluate_in_child([&] { return !wait_until_readable(port, 0) && run_round_trip(1); }));
  EXPECT_TRUE(wait_until_readable(port, 0));
  Message reply;
  ASSERT_EQ(receive(reply, 0), 0);
  EXPECT_EQ(get_low_half(reply.get_header().tid), 2U);
  EXPECT_TRUE(run_round_trip(3));
  EXPECT_TRUE(wait_for_service_state([](State& state) { return state.ends.size() == 1; }));
}

TEST_P(UmadLibraryTest, ForkPreservesFileThatReusesPortDescriptor) {
  const EventFd file;
  file.raise();
  ASSERT_EQ(dup2(file.get_fd(), port), port);
  EXPECT_TRUE(evaluate_in_child([&] { return wait_until_readable(port, 0); }));
}

}  // namespace
}  // namespace madtun
