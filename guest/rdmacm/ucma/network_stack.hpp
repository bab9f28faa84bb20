// The network namespace of the process, which the kernel's CM consults for its caller. Interfaces
// are identified by their index, and zero means none.
#pragma once

#include <expected>

#include "mad/ids.hpp"

namespace madtun::rdmacm {

struct RouteQuery {
  Gid destination;
  Gid source;  // If zero, the kernel selects one.
  uint32_t interface = 0;
  bool is_fib_match = false;  // Requests the table's entry, like `ip route get fibmatch`.

  auto operator<=>(const RouteQuery&) const = default;
};

struct Route {
  uint32_t interface = 0;  // Zero for a table entry with several next hops.
  Gid preferred_source;
  uint8_t prefix_length = 0;  // Meaningful only with is_fib_match. Zero for a default route.
  uint8_t hop_limit = 0;      // Zero unless the route has that metric.
  bool is_local = false;
  bool has_gateway = false;
};

// The defaults are those of Linux.
struct NetworkSettings {
  // net.ipv4.ip_local_port_range, inclusive.
  uint16_t first_local_port = 32768;
  uint16_t last_local_port = 60999;
  bool is_bind_ipv6_only = false;  // net.ipv6.bindv6only
};

struct IgmpMembership {
  uint32_t interface = 0;
  Gid group;

  auto operator<=>(const IgmpMembership&) const = default;
};

class NetworkStack {
 public:
  virtual ~NetworkStack() = default;

  // Returns the interface that has `address`. If several have it, `preferred` takes precedence.
  virtual uint32_t find_interface(const Gid& address, uint32_t preferred) = 0;
  // The error is an errno.
  virtual std::expected<Route, int> find_route(const RouteQuery& query) = 0;
  virtual NetworkSettings get_settings() = 0;

  // Returns zero or an errno. Each successful call requires one call of drop_membership().
  virtual int add_membership(const IgmpMembership& membership) = 0;
  virtual void drop_membership(const IgmpMembership& membership) = 0;
};

}  // namespace madtun::rdmacm
