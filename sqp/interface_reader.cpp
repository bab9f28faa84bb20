#include "sqp/interface_reader.hpp"

#include <linux/if_ether.h>
#include <linux/if_link.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <rdma/rdma_netlink.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <functional>
#include <limits>
#include <string_view>

#include "mad/rdma_cm.hpp"
#include "os/fd.hpp"
#include "os/mnl.hpp"

namespace madtun {
namespace {

// The kinds whose IFLA_LINK is a lower interface. That of a veth, for example, is its peer.
constexpr std::string_view kStackedKinds[] = {"vlan",   "macvlan", "macvtap",
                                              "ipvlan", "ipvtap",  "macsec"};
// The socket priority of each AddressAttributes::get_tos_index(), as in rt_tos2priority().
constexpr std::array<uint32_t, 4> kTosPriorities{TC_PRIO_BESTEFFORT, TC_PRIO_BULK,
                                                 TC_PRIO_INTERACTIVE, TC_PRIO_INTERACTIVE_BULK};

class NetlinkRequest {
 public:
  using Handler = std::function<void(const nlmsghdr*)>;

  NetlinkRequest(uint16_t type, uint16_t flags, size_t header_size) {
    header_->nlmsg_type = type;
    header_->nlmsg_flags = NLM_F_REQUEST | flags;
    mnl_nlmsg_put_extra_header(header_, header_size);
  }

  void put_u32(uint16_t type, uint32_t value) { mnl_attr_put_u32(header_, type, value); }

  // Calls `on_reply` for each reply. Throws with EINTR if a change interrupts a dump.
  void send(int protocol, Handler on_reply) const {
    const MnlSocket socket(mnl_socket_open2(protocol, SOCK_CLOEXEC), mnl_socket_close);
    if (!socket || mnl_socket_sendto(socket.get(), header_, header_->nlmsg_len) < 0)
      throw_errno("netlink");
    const auto callback = [](const nlmsghdr* reply, void* handler) {
      (*static_cast<Handler*>(handler))(reply);
      return (reply->nlmsg_flags & NLM_F_MULTI) != 0 ? MNL_CB_OK : MNL_CB_STOP;
    };
    std::vector<char> buffer(size_t{64} << 10);
    for (int result = MNL_CB_OK; result == MNL_CB_OK;) {
      const ssize_t size = mnl_socket_recvfrom(socket.get(), buffer.data(), buffer.size());
      result = size < 0 ? MNL_CB_ERROR : mnl_cb_run(buffer.data(), size, 0, 0, callback, &on_reply);
      if (result == MNL_CB_ERROR) throw_errno("netlink");
    }
  }

 private:
  alignas(nlmsghdr) std::array<char, 64> request_{};
  nlmsghdr* header_ = mnl_nlmsg_put_header(request_.data());
};

std::string find_string(const Attributes& attributes, uint16_t type) {
  const nlattr* const attribute = find_attribute(attributes, type);
  return attribute != nullptr ? mnl_attr_get_str(attribute) : "";
}

VlanLink parse_vlan_link(const Attributes& data) {
  VlanLink vlan{Vlan(find_payload<uint16_t>(data, IFLA_VLAN_ID).value_or(0)),
                find_payload<Be16>(data, IFLA_VLAN_PROTOCOL).value_or(ETH_P_8021Q) == ETH_P_8021Q};
  for (const nlattr* entry : parse_nested(find_attribute(data, IFLA_VLAN_EGRESS_QOS))) {
    const auto mapping = find_payload<ifla_vlan_qos_mapping>({entry}, IFLA_VLAN_QOS_MAPPING);
    for (size_t index = 0; mapping && index < kTosPriorities.size(); ++index) {
      if (mapping->from == kTosPriorities[index])
        vlan.service_levels[index] = static_cast<uint8_t>(mapping->to);
    }
  }
  return vlan;
}

void parse_link(const nlmsghdr* message, Interfaces& interfaces) {
  const auto index = static_cast<const ifinfomsg*>(mnl_nlmsg_get_payload(message))->ifi_index;
  const Attributes link = parse_attributes(message, sizeof(ifinfomsg));
  Interface& interface = interfaces[index];
  interface.name = find_string(link, IFLA_IFNAME);
  interface.mtu = find_payload<uint32_t>(link, IFLA_MTU).value_or(0);
  interface.mac = find_payload<Octets<6>>(link, IFLA_ADDRESS).value_or(Octets<6>());

  const Attributes info = parse_nested(find_attribute(link, IFLA_LINKINFO));
  const std::string kind = find_string(info, IFLA_INFO_KIND);
  if (kind == "vlan")
    interface.vlan = parse_vlan_link(parse_nested(find_attribute(info, IFLA_INFO_DATA)));
  // A parent in another namespace gets ifindex 0, which no interface has.
  if (std::ranges::contains(kStackedKinds, kind)) {
    const bool is_local = find_attribute(link, IFLA_LINK_NETNSID) == nullptr;
    interface.lower_indexes.push_back(is_local ? find_payload<uint32_t>(link, IFLA_LINK).value_or(0)
                                               : 0);
  }
  if (const auto master = find_payload<uint32_t>(link, IFLA_MASTER))
    interfaces[*master].lower_indexes.push_back(index);

  struct Ipv6Settings {  // The first two of the DEVCONF_ array.
    int32_t forwarding, hop_limit;
  };
  const Attributes families = parse_nested(find_attribute(link, IFLA_AF_SPEC));
  const Attributes ipv6 = parse_nested(find_attribute(families, AF_INET6));
  if (const auto settings = find_payload<Ipv6Settings>(ipv6, IFLA_INET6_CONF))
    interface.ipv6_hop_limit = static_cast<uint8_t>(settings->hop_limit);
}

void parse_address(const nlmsghdr* message, Interfaces& interfaces) {
  constexpr uint8_t kIpv4PrefixBits = 96;
  const auto& header = *static_cast<const ifaddrmsg*>(mnl_nlmsg_get_payload(message));
  const auto interface = interfaces.find(header.ifa_index);
  if (interface == interfaces.end()) return;
  const Attributes attributes = parse_attributes(message, sizeof header);
  // If both are present, IFA_ADDRESS may be the peer's.
  const uint16_t type = find_attribute(attributes, IFA_LOCAL) != nullptr ? IFA_LOCAL : IFA_ADDRESS;
  auto& prefix_lengths = interface->second.prefix_lengths;
  if (header.ifa_family == AF_INET) {
    const Gid gid = make_ipv4_gid(find_payload<Be32>(attributes, type).value_or(0));
    prefix_lengths[gid] = static_cast<uint8_t>(kIpv4PrefixBits + header.ifa_prefixlen);
  } else if (header.ifa_family == AF_INET6) {
    prefix_lengths[find_payload<Gid>(attributes, type).value_or(Gid())] = header.ifa_prefixlen;
  }
}

}  // namespace

Interfaces read_interfaces() {
  Interfaces interfaces;
  NetlinkRequest links(RTM_GETLINK, NLM_F_DUMP, sizeof(ifinfomsg));
  links.put_u32(IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
  links.send(NETLINK_ROUTE, [&](const nlmsghdr* message) { parse_link(message, interfaces); });
  NetlinkRequest(RTM_GETADDR, NLM_F_DUMP, sizeof(ifaddrmsg))
      .send(NETLINK_ROUTE, [&](const nlmsghdr* message) { parse_address(message, interfaces); });
  return interfaces;
}

uint32_t read_port_ifindex(uint32_t device_index, int port_number) {
  NetlinkRequest request(RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_PORT_GET), 0, 0);
  request.put_u32(RDMA_NLDEV_ATTR_DEV_INDEX, device_index);
  request.put_u32(RDMA_NLDEV_ATTR_PORT_INDEX, port_number);
  uint32_t ifindex = 0;
  request.send(NETLINK_RDMA, [&](const nlmsghdr* reply) {
    const Attributes attributes = parse_attributes(reply, 0);
    ifindex = find_payload<uint32_t>(attributes, RDMA_NLDEV_ATTR_NDEV_INDEX).value_or(0);
  });
  return ifindex;
}

// The unit hides /proc/sys. The second line of this file is "Ip: FORWARDING DEFAULT_TTL ...".
uint8_t read_default_ttl() {
  std::ifstream file("/proc/self/net/snmp");
  std::string label;
  unsigned forwarding = 0, ttl = 0;
  file.ignore(std::numeric_limits<std::streamsize>::max(), '\n') >> label >> forwarding >> ttl;
  return ttl != 0 ? static_cast<uint8_t>(ttl) : AddressAttributes().hop_limit;
}

}  // namespace madtun
