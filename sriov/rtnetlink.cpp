#include "sriov/rtnetlink.hpp"

#include <libmnl/libmnl.h>
#include <linux/if_link.h>
#include <linux/rtnetlink.h>
#include <net/if_arp.h>

#include <algorithm>
#include <array>
#include <vector>

#include "os/fd.hpp"
#include "os/mnl.hpp"

namespace madtun {
namespace {

// All of an interface's functions come in one message, at about 250 bytes each.
constexpr size_t kMaxReplySize = size_t{256} << 10;

// One request about one interface, and its reply.
class LinkRequest {
 public:
  LinkRequest(uint16_t type, uint16_t flags, int ifindex) {
    header_->nlmsg_type = type;
    header_->nlmsg_flags = NLM_F_REQUEST | flags;
    static_cast<ifinfomsg*>(mnl_nlmsg_put_extra_header(header_, sizeof(ifinfomsg)))->ifi_index =
        ifindex;
  }

  nlmsghdr* get_header() { return header_; }

  // The returned message is valid for the lifetime of this object.
  const nlmsghdr* send() {
    const MnlSocket socket(mnl_socket_open2(NETLINK_ROUTE, SOCK_CLOEXEC), mnl_socket_close);
    if (!socket || mnl_socket_sendto(socket.get(), header_, header_->nlmsg_len) < 0) {
      throw_errno("rtnetlink");
    }
    const ssize_t size = mnl_socket_recvfrom(socket.get(), reply_.data(), reply_.size());
    if (size < 0 || mnl_cb_run(reply_.data(), size, 0, 0, nullptr, nullptr) < 0) {
      throw_errno("rtnetlink");
    }
    return reinterpret_cast<const nlmsghdr*>(reply_.data());
  }

 private:
  alignas(nlmsghdr) std::array<char, 256> request_{};
  nlmsghdr* header_ = mnl_nlmsg_put_header(request_.data());
  std::vector<char> reply_ = std::vector<char>(kMaxReplySize);
};

void parse_settings(const Attributes& info, FunctionState& function) {
  const auto link = find_payload<ifla_vf_link_state>(info, IFLA_VF_LINK_STATE);
  function.is_link_disabled = link && link->link_state == IFLA_VF_LINK_STATE_DISABLE;
  if (function.is_ethernet()) {
    const auto vlan = find_payload<ifla_vf_vlan>(info, IFLA_VF_VLAN);
    const auto spoofing = find_payload<ifla_vf_spoofchk>(info, IFLA_VF_SPOOFCHK);
    if (vlan) function.vlan = Vlan(static_cast<uint16_t>(vlan->vlan));
    function.checks_spoofing = spoofing && spoofing->setting == 1;  // All ones if unsupported.
    return;
  }
  const auto node = find_payload<ifla_vf_guid>(info, IFLA_VF_IB_NODE_GUID);
  const auto port = find_payload<ifla_vf_guid>(info, IFLA_VF_IB_PORT_GUID);
  if (!node || !port) {
    function.fault = "has a driver that does not report its GUIDs, so they cannot be checked";
    function.remedy = "use a newer kernel";
    return;
  }
  function.node_guid = Guid(node->guid);
  function.port_guid = Guid(port->guid);
}

// The kernel applies a message's attributes in a fixed order, so each is sent in a separate
// message.
template <class Payload>
void set_attribute(const FunctionState& function, uint16_t type, Payload payload) {
  payload.vf = function.index;
  LinkRequest request(RTM_SETLINK, NLM_F_ACK, function.ifindex);
  nlattr* const list = mnl_attr_nest_start(request.get_header(), IFLA_VFINFO_LIST);
  nlattr* const info = mnl_attr_nest_start(request.get_header(), IFLA_VF_INFO);
  mnl_attr_put(request.get_header(), type, sizeof payload, &payload);
  mnl_attr_nest_end(request.get_header(), info);
  mnl_attr_nest_end(request.get_header(), list);
  request.send();
}

}  // namespace

std::map<uint32_t, FunctionState> read_settings(int ifindex) {
  LinkRequest request(RTM_GETLINK, 0, ifindex);
  mnl_attr_put_u32(request.get_header(), IFLA_EXT_MASK, RTEXT_FILTER_VF | RTEXT_FILTER_SKIP_STATS);
  const nlmsghdr* const reply = request.send();
  const Attributes link = parse_attributes(reply, sizeof(ifinfomsg));

  FunctionState common{.ifindex = ifindex};
  if (const nlattr* name = find_attribute(link, IFLA_IFNAME)) {
    common.interface = mnl_attr_get_str(name);
  }
  if (static_cast<const ifinfomsg*>(mnl_nlmsg_get_payload(reply))->ifi_type != ARPHRD_INFINIBAND) {
    common.link_layer = LinkLayer::ethernet;
    // A bond changes IFLA_ADDRESS. An adapter whose address is random has no permanent one.
    common.physical_mac = find_payload<MacAddress>(link, IFLA_PERM_ADDRESS)
                              .or_else([&] { return find_payload<MacAddress>(link, IFLA_ADDRESS); })
                              .value_or(MacAddress());
  }
  std::map<uint32_t, FunctionState> functions;
  for (const nlattr* nest : parse_nested(find_attribute(link, IFLA_VFINFO_LIST))) {
    const Attributes info = parse_nested(nest);
    const auto mac = find_payload<ifla_vf_mac>(info, IFLA_VF_MAC);  // Present for every function.
    if (!mac) continue;
    FunctionState& function = functions[mac->vf] = common;
    function.index = mac->vf;
    if (function.is_ethernet()) std::copy_n(mac->mac, function.mac.size(), function.mac.begin());
    parse_settings(info, function);
  }
  return functions;
}

void write_setting(const FunctionState& function, const FunctionStep& step) {
  switch (step.kind) {
    case FunctionStep::Kind::disable_link:
      return set_attribute(function, IFLA_VF_LINK_STATE,
                           ifla_vf_link_state{.link_state = IFLA_VF_LINK_STATE_DISABLE});
    case FunctionStep::Kind::enable_link:  // It then follows the physical port's.
      return set_attribute(function, IFLA_VF_LINK_STATE,
                           ifla_vf_link_state{.link_state = IFLA_VF_LINK_STATE_AUTO});
    case FunctionStep::Kind::set_guid:
      set_attribute(function, IFLA_VF_IB_NODE_GUID, ifla_vf_guid{.guid = step.guid.value()});
      set_attribute(function, IFLA_VF_IB_PORT_GUID, ifla_vf_guid{.guid = step.guid.value()});
      return;
    case FunctionStep::Kind::set_mac: {
      ifla_vf_mac payload{};
      std::ranges::copy(step.mac, payload.mac);
      return set_attribute(function, IFLA_VF_MAC, payload);
    }
    case FunctionStep::Kind::set_vlan:
      return set_attribute(function, IFLA_VF_VLAN, ifla_vf_vlan{.vlan = step.vlan.value()});
    case FunctionStep::Kind::check_spoofing:
      return set_attribute(function, IFLA_VF_SPOOFCHK, ifla_vf_spoofchk{.setting = 1});
    case FunctionStep::Kind::rebind:
      return;
  }
}

}  // namespace madtun
