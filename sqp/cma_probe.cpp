// This uses the ABI of rdma_ucm directly. librdmacm would load ib_cm, which then takes the port's
// CM, and would keep every device open.
#include "sqp/cma_probe.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

#include <bit>
#include <cstring>

#include "mad/rdma_cm.hpp"
#include "mad/time.hpp"
#include "os/fd.hpp"

namespace madtun {
namespace {

constexpr Milliseconds kCmaEventTimeout = 1s;

sockaddr_in6 make_sockaddr(const Gid& gid, uint32_t ifindex) {
  if (!is_ipv4(gid)) return {AF_INET6, 0, 0, std::bit_cast<in6_addr>(gid), ifindex};
  const sockaddr_in ipv4{AF_INET, 0, {htonl(to_ipv4(gid))}};
  sockaddr_in6 address{};
  std::memcpy(&address, &ipv4, sizeof ipv4);
  return address;
}

uint64_t to_user_address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Closing it destroys its ids.
class UcmaFile {
 public:
  std::optional<rdma_ucm_query_route_resp> resolve_route(const sockaddr_in6& source,
                                                         std::optional<uint8_t> tos) const {
    rdma_ucm_create_id_resp created{};
    // An id whose uid is zero gets no events.
    const rdma_ucm_create_id create{
        .uid = 1, .response = to_user_address(&created), .ps = RDMA_PS_TCP};
    if (!execute(RDMA_USER_CM_CMD_CREATE_ID, create, sizeof created)) return std::nullopt;
    const uint8_t tos_value = tos.value_or(0);
    const rdma_ucm_set_option option{to_user_address(&tos_value), created.id, RDMA_OPTION_ID,
                                     RDMA_OPTION_ID_TOS, sizeof tos_value};
    if (tos && !execute(RDMA_USER_CM_CMD_SET_OPTION, option)) return std::nullopt;

    const auto timeout_ms = static_cast<uint32_t>(kCmaEventTimeout.count());
    const rdma_ucm_resolve_ip resolve{source, {source.sin6_family}, created.id, timeout_ms};
    rdma_ucm_query_route_resp route{};
    const rdma_ucm_query query{to_user_address(&route), created.id};
    const bool is_resolved =
        execute(RDMA_USER_CM_CMD_RESOLVE_IP, resolve) && wait_for_success() &&
        execute(RDMA_USER_CM_CMD_RESOLVE_ROUTE, rdma_ucm_resolve_route{created.id, timeout_ms}) &&
        wait_for_success() && execute(RDMA_USER_CM_CMD_QUERY_ROUTE, query, sizeof route);
    return is_resolved && route.num_paths != 0 ? std::optional(route) : std::nullopt;
  }

 private:
  template <class Command>
  bool execute(uint32_t code, const Command& command, uint16_t response_size = 0) const {
    const struct {
      rdma_ucm_cmd_hdr header;
      Command body;
    } message{{code, sizeof command, response_size}, command};
    return write(fd_.get(), &message, sizeof message) >= 0;
  }

  bool wait_for_success() const {
    rdma_ucm_event_resp event{};
    return wait_for_events(fd_.get(), POLLIN, Clock::now() + kCmaEventTimeout) &&
           execute(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{to_user_address(&event)},
                   sizeof event) &&
           event.status == 0;
  }

  Fd fd_{open(kUcmaDevicePath, O_RDWR | O_NONBLOCK | O_CLOEXEC)};
};

}  // namespace

std::optional<CmaDefaults> probe_cma(const Gid& source, uint32_t ifindex, Guid node_guid) {
  const UcmaFile file;
  const sockaddr_in6 address = make_sockaddr(source, ifindex);
  auto route = file.resolve_route(address, std::nullopt);
  if (!route || std::bit_cast<Guid>(route->node_guid) != node_guid) return std::nullopt;
  CmaDefaults defaults{.tos = route->ib_route[0].traffic_class};
  for (const uint8_t tos : Octets<4>{0x00, 0x08, 0x10, 0x18}) {
    route = file.resolve_route(address, tos);
    if (!route) return std::nullopt;
    defaults.service_levels[AddressAttributes::get_tos_index(tos)] = route->ib_route[0].sl;
  }
  return defaults;
}

}  // namespace madtun
