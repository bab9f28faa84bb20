// Times RDMA-CM's connection set-up, one connection after another, through the stock librdmacm.
//
//   connect_bench serve ADDRESS PORT
//   connect_bench ADDRESS PORT SOURCE COUNT PAUSE_MS
//
// The client sleeps for PAUSE_MS before each connection, and prints the median time from a new id
// to ESTABLISHED.
#include <netdb.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

namespace {

void check_success(bool has_succeeded, const char* operation) {
  if (has_succeeded) return;
  std::perror(operation);
  std::exit(1);
}

sockaddr* resolve_address(const std::string& host, const char* port) {
  addrinfo* result = nullptr;
  const addrinfo hints{.ai_flags = AI_NUMERICHOST};
  check_success(getaddrinfo(host.c_str(), port, &hints, &result) == 0, "getaddrinfo");
  return result->ai_addr;
}

struct Event {
  rdma_cm_event_type type;
  rdma_cm_id* id;
};

Event read_event(rdma_event_channel* channel) {
  rdma_cm_event* event = nullptr;
  check_success(rdma_get_cm_event(channel, &event) == 0, "rdma_get_cm_event");
  const Event copy{event->event, event->id};
  rdma_ack_cm_event(event);
  return copy;
}

void expect_event(rdma_event_channel* channel, rdma_cm_event_type expected) {
  check_success(read_event(channel).type == expected, rdma_event_str(expected));
}

// All QPs share one completion queue, as in a real program, so its cost is not measured.
void create_qp(rdma_cm_id* id) {
  static ibv_cq* const cq = ibv_create_cq(id->verbs, 2, nullptr, nullptr, 0);
  ibv_qp_init_attr attributes{
      .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  check_success(rdma_create_qp(id, nullptr, &attributes) == 0, "rdma_create_qp");
}

void destroy_id(rdma_cm_id* id) {
  rdma_destroy_qp(id);
  rdma_destroy_id(id);
}

[[noreturn]] void run_server(rdma_event_channel* channel, sockaddr* address) {
  rdma_cm_id* listener = nullptr;
  check_success(rdma_create_id(channel, &listener, nullptr, RDMA_PS_TCP) == 0 &&
                    rdma_bind_addr(listener, address) == 0 && rdma_listen(listener, 8) == 0,
                "listen");
  std::puts("listening");
  std::fflush(stdout);
  for (;;) {
    const auto [type, id] = read_event(channel);
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      create_qp(id);
      check_success(rdma_accept(id, nullptr) == 0, "rdma_accept");
    } else if (type == RDMA_CM_EVENT_DISCONNECTED) {
      rdma_disconnect(id);
      destroy_id(id);
    }
  }
}

double connect_once(rdma_event_channel* channel, sockaddr* source, sockaddr* server) {
  constexpr int kTimeoutMs = 10'000;
  const auto start = std::chrono::steady_clock::now();
  rdma_cm_id* id = nullptr;
  check_success(rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP) == 0, "rdma_create_id");
  check_success(rdma_resolve_addr(id, source, server, kTimeoutMs) == 0, "rdma_resolve_addr");
  expect_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
  check_success(rdma_resolve_route(id, kTimeoutMs) == 0, "rdma_resolve_route");
  expect_event(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
  create_qp(id);
  check_success(rdma_connect(id, nullptr) == 0, "rdma_connect");
  expect_event(channel, RDMA_CM_EVENT_ESTABLISHED);
  const std::chrono::duration<double, std::micro> elapsed =
      std::chrono::steady_clock::now() - start;
  check_success(rdma_disconnect(id) == 0, "rdma_disconnect");
  expect_event(channel, RDMA_CM_EVENT_DISCONNECTED);
  destroy_id(id);
  return elapsed.count();
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> args(argv + 1, argv + argc);
  rdma_event_channel* const channel = rdma_create_event_channel();
  check_success(channel != nullptr, "rdma_create_event_channel");
  if (args.at(0) == "serve") run_server(channel, resolve_address(args.at(1), args.at(2).c_str()));
  sockaddr* const server = resolve_address(args.at(0), args.at(1).c_str());
  sockaddr* const source = resolve_address(args.at(2), "0");
  std::vector<double> times(std::stoul(args.at(3)));
  const std::chrono::milliseconds pause(std::stoul(args.at(4)));
  for (double& time : times) {
    std::this_thread::sleep_for(pause);
    time = connect_once(channel, source, server);
  }
  std::ranges::sort(times);
  std::printf("%.0f\n", times.at(times.size() / 2));
}
