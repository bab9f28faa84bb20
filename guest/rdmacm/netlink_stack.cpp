// The guest libraries may not link libmnl, so this file encodes its two requests itself.
#include "guest/rdmacm/netlink_stack.hpp"

#include <fcntl.h>
#include <linux/rtnetlink.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>
#include <vector>

#include "mad/rdma_cm.hpp"

namespace madtun::rdmacm {
namespace {

constexpr size_t kNetlinkBufferSize = 32768;  // The kernel's limit for one part of a dump.

template <class T>
Bytes get_object_bytes(const T& object) {
  return {reinterpret_cast<const uint8_t*>(&object), sizeof object};
}

// Missing bytes are zero.
template <class T>
T read_object(Bytes bytes) {
  T object{};
  std::ranges::copy(bytes.first(std::min(bytes.size(), sizeof object)),
                    reinterpret_cast<uint8_t*>(&object));
  return object;
}

Bytes skip_aligned(Bytes bytes, size_t size) {
  return bytes.subspan(std::min<size_t>(NLMSG_ALIGN(size), bytes.size()));
}

Bytes get_address_bytes(const Gid& address) {
  return to_bytes(address).last(is_ipv4(address) ? 4 : 16);
}

Gid read_address(Bytes bytes) {
  return bytes.size() == 4 ? make_ipv4_gid(read_object<Be32>(bytes)) : read_object<Gid>(bytes);
}

// Returns the payload of the attribute of `type`, or an empty span.
Bytes find_attribute(Bytes attributes, uint16_t type) {
  while (attributes.size() >= sizeof(rtattr)) {
    const auto header = read_object<rtattr>(attributes);
    if (header.rta_len < sizeof header || header.rta_len > attributes.size()) break;
    if ((header.rta_type & NLA_TYPE_MASK) == type)
      return attributes.first(header.rta_len).subspan(sizeof header);
    attributes = skip_aligned(attributes, header.rta_len);
  }
  return {};
}

class NetlinkRequest {
 public:
  NetlinkRequest(uint16_t type, uint16_t flags, Bytes body)
      : header_{.nlmsg_type = type, .nlmsg_flags = static_cast<uint16_t>(NLM_F_REQUEST | flags)},
        bytes_(sizeof header_) {
    bytes_.append_range(body);
  }

  // The size of `payload` must be a multiple of four.
  void add_attribute(uint16_t type, Bytes payload) {
    const rtattr header{static_cast<uint16_t>(sizeof header + payload.size()), type};
    bytes_.append_range(get_object_bytes(header));
    bytes_.append_range(payload);
  }

  // Calls on_message(payload) for each message of the response. Returns zero or an errno. The
  // kernel queues each part before send() or the previous recv() returns, so this never waits.
  int execute(auto on_message) {
    header_.nlmsg_len = static_cast<uint32_t>(bytes_.size());
    std::memcpy(bytes_.data(), &header_, sizeof header_);
    const Fd fd(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
    if (!fd || send(fd.get(), bytes_.data(), bytes_.size(), 0) < 0) return errno;
    const auto buffer = std::make_unique_for_overwrite<uint8_t[]>(kNetlinkBufferSize);
    for (;;) {
      const ssize_t size = recv(fd.get(), buffer.get(), kNetlinkBufferSize, MSG_DONTWAIT);
      // EAGAIN has a special meaning for the commands.
      if (size < 0) return errno == EAGAIN ? EIO : errno;
      for (Bytes messages(buffer.get(), static_cast<size_t>(size)); !messages.empty();) {
        const auto header = read_object<nlmsghdr>(messages);
        if (header.nlmsg_len < sizeof header || header.nlmsg_len > messages.size()) return EIO;
        const Bytes payload = messages.first(header.nlmsg_len).subspan(sizeof header);
        if (header.nlmsg_type == NLMSG_ERROR || header.nlmsg_type == NLMSG_DONE) {
          const int error = -read_object<int>(payload);
          return error == EAGAIN ? ENETUNREACH : error;
        }
        on_message(payload);
        if ((header.nlmsg_flags & NLM_F_MULTI) == 0) return 0;
        messages = skip_aligned(messages, header.nlmsg_len);
      }
    }
  }

 private:
  nlmsghdr header_;
  std::vector<uint8_t> bytes_;
};

std::multimap<Gid, uint32_t> read_interfaces() {
  std::multimap<Gid, uint32_t> interfaces;
  NetlinkRequest(RTM_GETADDR, NLM_F_DUMP, get_object_bytes(ifaddrmsg{}))
      .execute([&](Bytes payload) {
        const auto header = read_object<ifaddrmsg>(payload);
        if (header.ifa_family != AF_INET && header.ifa_family != AF_INET6) return;
        const Bytes attributes = skip_aligned(payload, sizeof header);
        // If IFA_LOCAL is present, IFA_ADDRESS may be the address of a point-to-point peer.
        Bytes address = find_attribute(attributes, IFA_LOCAL);
        if (address.empty()) address = find_attribute(attributes, IFA_ADDRESS);
        if (!address.empty()) interfaces.emplace(read_address(address), header.ifa_index);
      });
  return interfaces;
}

Route parse_route(Bytes payload) {
  const auto header = read_object<rtmsg>(payload);
  const Bytes attributes = skip_aligned(payload, sizeof header);
  const Bytes hop_limit = find_attribute(find_attribute(attributes, RTA_METRICS), RTAX_HOPLIMIT);
  return {.interface = read_object<uint32_t>(find_attribute(attributes, RTA_OIF)),
          .preferred_source = read_address(find_attribute(attributes, RTA_PREFSRC)),
          .prefix_length = header.rtm_dst_len,
          .hop_limit = static_cast<uint8_t>(read_object<uint32_t>(hop_limit)),
          .is_local = header.rtm_type == RTN_LOCAL,
          .has_gateway = !find_attribute(attributes, RTA_GATEWAY).empty() ||
                         !find_attribute(attributes, RTA_VIA).empty()};
}

std::expected<Route, int> read_route(const RouteQuery& query) {
  const uint8_t address_bits = is_ipv4(query.destination) ? 32 : 128;
  const rtmsg header{
      .rtm_family = is_ipv4(query.destination) ? uint8_t{AF_INET} : uint8_t{AF_INET6},
      .rtm_dst_len = address_bits,
      .rtm_src_len = query.source ? address_bits : uint8_t{0},
      .rtm_flags = query.is_fib_match ? RTM_F_FIB_MATCH : 0U};
  NetlinkRequest request(RTM_GETROUTE, 0, get_object_bytes(header));
  request.add_attribute(RTA_DST, get_address_bytes(query.destination));
  if (query.source) request.add_attribute(RTA_SRC, get_address_bytes(query.source));
  if (query.interface != 0) request.add_attribute(RTA_OIF, get_object_bytes(query.interface));
  Route route;
  const int error = request.execute([&](Bytes payload) { route = parse_route(payload); });
  if (error != 0) return std::unexpected(error);
  return route;
}

// Returns the numbers in a file of /proc/sys, or none if it cannot be read.
std::vector<uint16_t> read_sysctl(const char* path) {
  std::array<char, 64> text{};
  const Fd fd(open(path, O_RDONLY | O_CLOEXEC));
  const ssize_t size = fd ? read(fd.get(), text.data(), text.size()) : 0;
  std::vector<uint16_t> numbers;
  const char* const end = text.data() + std::max<ssize_t>(size, 0);
  for (const char* position = text.data(); position < end;) {
    uint16_t number = 0;
    const auto [separator, error] = std::from_chars(position, end, number);
    if (error != std::errc()) break;
    numbers.push_back(number);
    position = std::min(separator + 1, end);
  }
  return numbers;
}

NetworkSettings read_settings() {
  NetworkSettings settings;
  const std::vector<uint16_t> range = read_sysctl("/proc/sys/net/ipv4/ip_local_port_range");
  if (range.size() == 2 && range[0] != 0 && range[0] <= range[1]) {
    settings.first_local_port = range[0];
    settings.last_local_port = range[1];
  }
  settings.is_bind_ipv6_only =
      std::ranges::contains(read_sysctl("/proc/sys/net/ipv6/bindv6only"), 1);
  return settings;
}

}  // namespace

NetlinkStack::Cache& NetlinkStack::get_cache() {
  if (const Time now = Clock::now(); now >= cache_.expiry) cache_ = {now + kCacheLifetime};
  return cache_;
}

uint32_t NetlinkStack::find_interface(const Gid& address, uint32_t preferred) {
  auto& interfaces = get_cache().interfaces;
  if (!interfaces) interfaces = read_interfaces();
  const auto [first, end] = interfaces->equal_range(address);
  if (first == end) return 0;
  const auto is_preferred = [&](const auto& entry) { return entry.second == preferred; };
  return std::any_of(first, end, is_preferred) ? preferred : first->second;
}

std::expected<Route, int> NetlinkStack::find_route(const RouteQuery& query) {
  auto& routes = get_cache().routes;
  if (const auto it = routes.find(query); it != routes.end()) return it->second;
  const auto route = read_route(query);
  if (route) routes.emplace(query, *route);
  return route;
}

NetworkSettings NetlinkStack::get_settings() {
  auto& settings = get_cache().settings;
  if (!settings) settings = read_settings();
  return *settings;
}

// The socket has no port, so it receives none of the group's packets.
int NetlinkStack::add_membership(const IgmpMembership& membership) {
  if (!memberships_.contains(membership)) {
    Fd fd(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    const ip_mreqn request{.imr_multiaddr = {htonl(to_ipv4(membership.group))},
                           .imr_ifindex = static_cast<int>(membership.interface)};
    if (!fd || setsockopt(fd.get(), IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof request) < 0)
      return errno;
    memberships_[membership].fd = std::move(fd);
  }
  ++memberships_.at(membership).user_count;
  return 0;
}

void NetlinkStack::drop_membership(const IgmpMembership& membership) {
  if (--memberships_.at(membership).user_count == 0) memberships_.erase(membership);
}

}  // namespace madtun::rdmacm
