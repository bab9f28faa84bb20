#include "daemon/port/vf_tunnel_qp.hpp"

#include <algorithm>

#include "mad/text.hpp"
#include "os/fd.hpp"

namespace madtun {
namespace {

constexpr const char* kVerbsDisabledMessage =
    "this VF may not use the verbs transport; it needs verbs = true";

// Returns the GIDs that a tunnel QP may use: on RoCE the VF's addresses, and on InfiniBand the
// port's own GID, because the adapter may not hold the VF's alias.
std::vector<Gid> get_tunnel_gids(const Vf& vf, const Port& port) {
  if (!port.is_roce()) return {port.make_gid(port.guid)};
  std::vector<Gid> addresses;
  for (const GidEntry& entry : vf.gids.get_table()) {
    if (entry.gid) addresses.push_back(entry.gid);
  }
  return addresses;
}

QpAttributes make_qp_attributes(const Vf& vf, const Port& port, int port_number) {
  const std::vector<Gid> addresses = get_tunnel_gids(vf, port);
  if (addresses.empty())
    throw TunnelError("the verbs transport needs an address, but none of the gids of vf " +
                      vf.policy.name + " is on the port");
  // Both ends use the same P_Key, and two limited members cannot communicate.
  const auto pkey =
      std::ranges::find_if(port.pkeys, [](Pkey key) { return key.can_communicate_with(key); });
  if (pkey == port.pkeys.end())
    throw TunnelError("the verbs transport needs a full-member P_Key, but port " +
                      to_string(port.guid) + " has none");
  constexpr uint32_t kUnprivilegedQkeyMask = 0x7fff'ffff;
  return {.node_guid = port.node_guid,
          .port = static_cast<uint8_t>(port_number),
          .pkey_index = static_cast<uint16_t>(pkey - port.pkeys.begin()),
          .qkey = static_cast<uint32_t>(generate_random_bits() & kUnprivilegedQkeyMask),
          .gid = addresses.front()};
}

}  // namespace

std::shared_ptr<TunnelQp> VfTunnelQp::open(const Vf& vf, const Port& port) {
  if (!vf.policy.verbs) throw TunnelError(kVerbsDisabledMessage);
  if (qp_) return qp_;
  auto qp = std::make_shared<TunnelQp>(make_qp_attributes(vf, port, port_number_), kMaxAttachments,
                                       counters_);
  const auto process_qp = [this] {
    qp_->process_events();
    update_timer();
    on_work_();
  };
  retransmit_timer_ = loop_.add_timer(process_qp);
  completion_source_ = loop_.add_io_source(qp->get_fd(), process_qp);
  device_index_ = port.device_index;
  return qp_ = std::move(qp);
}

// If the QP's GID is removed from the port, the QP stays open unless the VF has another GID.
std::optional<std::string> VfTunnelQp::close_if_unusable(const Vf& vf, const Port& port) {
  if (!qp_) return std::nullopt;
  const std::vector<Gid> addresses = get_tunnel_gids(vf, port);
  const bool must_move =
      !addresses.empty() && std::ranges::count(addresses, qp_->get_attributes().gid) == 0;
  // The QP's verbs context can block the adapter's removal, and is invalid after it.
  const bool was_removed =
      port.is_removed || (port.device_index && port.device_index != device_index_);
  if (vf.policy.verbs && !must_move && !was_removed) return std::nullopt;
  completion_source_ = retransmit_timer_ = {};
  qp_.reset();
  if (was_removed) return "the adapter was removed";
  return vf.policy.verbs ? "the tunnel QP's address has left the port" : kVerbsDisabledMessage;
}

}  // namespace madtun
