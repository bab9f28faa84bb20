// Commands and expectations that the tests of the ucma layer share.
#pragma once

#include <gtest/gtest.h>
#include <infiniband/verbs.h>

#include "mad/text.hpp"
#include "tests/unit/rdmacm/fake_process.hpp"

namespace madtun::rdmacm {

inline std::string format_address(const sockaddr_in6& address) {
  const SocketAddress parsed = SocketAddress::from_sockaddr(address).value();
  return to_string(parsed.gid) + " " + std::to_string(parsed.port);
}

inline std::string format_address(const char* ip, uint16_t port) {
  return format_address(make_sockaddr(ip, port));
}

inline uint16_t get_local_port(FakeProcess& process, uint32_t id) {
  return ntohs(process.query_route(id).src_addr.sin6_port);
}

inline rdma_ucm_event_resp expect_event(FakeProcess& process, EventType type, int status = 0) {
  const rdma_ucm_event_resp event = process.pop_event().value();
  EXPECT_EQ(event.event, static_cast<uint32_t>(type));
  EXPECT_EQ(static_cast<int>(event.status), status);
  return event;
}

inline int query_qp_attr(FakeProcess& process, uint32_t id, ibv_qp_state state,
                         ib_uverbs_qp_attr& attributes) {
  return process.write_with_response(RDMA_USER_CM_CMD_INIT_QP_ATTR,
                                     rdma_ucm_init_qp_attr{.id = id, .qp_state = state},
                                     attributes);
}

inline ib_uverbs_qp_attr query_qp_attr(FakeProcess& process, uint32_t id, ibv_qp_state state) {
  ib_uverbs_qp_attr attributes{};
  EXPECT_EQ(query_qp_attr(process, id, state, attributes), 0);
  return attributes;
}

// Returns the member's handle, or an errno. The member's uid is 99.
inline std::expected<uint32_t, int> join_group(FakeProcess& process, uint32_t id,
                                               const char* group) {
  rdma_ucm_create_id_resp response{};
  const int error = process.write_with_response(
      RDMA_USER_CM_CMD_JOIN_IP_MCAST,
      rdma_ucm_join_ip_mcast{.uid = 99, .addr = make_sockaddr(group), .id = id}, response);
  if (error != 0) return std::unexpected(error);
  return response.id;
}

// Returns events_reported, or an errno.
inline std::expected<uint32_t, int> leave_group(FakeProcess& process, uint32_t member) {
  rdma_ucm_destroy_id_resp response{};
  const int error = process.write_with_response(RDMA_USER_CM_CMD_LEAVE_MCAST,
                                                rdma_ucm_destroy_id{.id = member}, response);
  if (error != 0) return std::unexpected(error);
  return response.events_reported;
}

inline Gid to_gid(const char* text) { return parse_gid(text).value(); }

// Returns the only packet that `vf` has sent since the previous call.
inline GuestPacket pop_packet(FakeVf& vf) {
  EXPECT_EQ(vf.sent_packets.size(), 1);
  return std::exchange(vf.sent_packets, {}).at(0);
}

// Returns an AF_IB address in the port space of `service_id`, whose low 16 bits are the port.
inline SocketAddress make_ib_address(const char* gid, uint64_t service_id, uint16_t pkey = 0x8010) {
  return {.family = AF_IB,
          .gid = to_gid(gid),
          .pkey = Pkey(pkey),
          .service_id = service_id,
          .service_id_mask = UINT64_MAX};
}

}  // namespace madtun::rdmacm
