// `madtun reach`: starts the router's path check, adds the conditions under which CM refuses a
// connection, and formats the result.
#include <fmt/format.h>

#include <algorithm>

#include "control/failure.hpp"
#include "daemon/api/requests.hpp"
#include "demux/cm/connection_table.hpp"
#include "demux/sa/diagnostics/reachability.hpp"

namespace madtun {
namespace {

PathStatus make_path_status(const ReachResult& reach) {
  // Indexed by PathRecord:Rate. Codes 0 and 1 are reserved.
  constexpr double kRatesGbps[] = {0,   0,   2.5, 10,  30,  5,   20, 40, 60,  80,  120, 14,  56,
                                   112, 168, 25,  100, 200, 300, 28, 50, 400, 600, 800, 1200};
  constexpr unsigned kMaxMtuCode = 5;
  const PathRecord& path = reach.path;
  PathStatus status{path.sgid, path.dgid, path.slid, path.dlid, reach.pkey, path.get_sl()};
  const unsigned mtu = umad_sa_get_rate_mtu_or_life(path.mtu);
  const unsigned rate = umad_sa_get_rate_mtu_or_life(path.rate);
  if (mtu >= 1 && mtu <= kMaxMtuCode) status.mtu = 128U << mtu;
  if (rate >= 2 && rate < std::size(kRatesGbps)) status.rate_gbps = kRatesGbps[rate];
  return status;
}

std::string format_pkeys(const std::vector<Pkey>& pkeys) {
  std::string text;
  for (const Pkey pkey : pkeys) text += (text.empty() ? "" : ", ") + to_string(pkey);
  return text.empty() ? "none" : text;
}

// The VF's key for a partition can be full only if the port's is.
bool is_port_full_member(const Port& port, Pkey pkey) {
  return std::ranges::count(port.pkeys, Pkey::full(pkey.partition())) != 0;
}

ReachReason describe_both_limited(const Port& port, const Vf& vf, const ReachResult& reach) {
  const std::string partition = to_string(reach.pkey);
  const std::string full = to_string(Pkey::full(reach.pkey.partition()));
  std::string vf_fix = fmt::format("put {} in the pkeys of vf {}", full, vf.policy.name);
  if (!is_port_full_member(port, reach.pkey))
    vf_fix += fmt::format(" and make port {} a full member in the SM", to_string(port.guid));
  const std::string peer_fix =
      reach.sibling != nullptr ? fmt::format("put it in those of vf {}", reach.sibling->policy.name)
                               : "make the peer a full member in the SM";
  if (reach.pkey.partition() == kDefaultPartition) {
    return {"both_limited",
            "both are limited members of the default partition, and the VF is in no other",
            "replace the default P_Key with that of a partition of their own"};
  }
  return {"both_limited", "both are limited members of partition " + partition,
          "one must be a full member: " + vf_fix + "; or " + peer_fix};
}

ReachReason describe_no_common_partition(const Port& port, const Vf& vf, const ReachResult& reach) {
  const bool is_limited_to_addresses = vf.shares_guid() && vf.view.ip_interface.pkey;
  const std::vector<Pkey> vf_pkeys = is_limited_to_addresses
                                         ? std::vector{vf.view.ip_interface.pkey}
                                         : vf.pkeys.get_preferred_keys();
  const auto is_tenant_pkey = [](Pkey pkey) { return pkey.partition() != kDefaultPartition; };
  std::string detail = fmt::format("the VF has {}{}, and the peer has {}", format_pkeys(vf_pkeys),
                                   is_limited_to_addresses ? " for its addresses" : "",
                                   format_pkeys(reach.peer_pkeys));
  if (!reach.has_all_peer_pkeys) detail += " among the keys that the SA returns to this port";

  std::vector<std::string> fixes;
  if (const auto key = std::ranges::find_if(vf_pkeys, is_tenant_pkey); key != vf_pkeys.end()) {
    const Partition partition = key->partition();
    fixes.push_back(reach.sibling != nullptr
                        ? fmt::format("add {} to the pkeys of vf {}",
                                      to_string(Pkey::full(partition)), reach.sibling->policy.name)
                        : fmt::format("make the peer a full member of partition {} in the SM",
                                      to_string(Pkey::limited(partition))));
  }
  const auto key = std::ranges::find_if(reach.peer_pkeys, is_tenant_pkey);
  if (key != reach.peer_pkeys.end()) {
    // A limited key suffices if the peer's key is full, and is the only option on a limited port.
    const Partition partition = key->partition();
    const bool may_be_limited = key->is_full() && !is_port_full_member(port, *key);
    fixes.push_back(
        fmt::format("add {} to the pkeys of vf {}",
                    to_string(may_be_limited ? Pkey::limited(partition) : Pkey::full(partition)),
                    vf.policy.name));
  }
  if (fixes.empty()) fixes.emplace_back("assign them a dedicated partition");
  return {"no_common_partition", detail,
          fmt::format("if they must communicate, {}", fmt::join(fixes, "; or "))};
}

ReachReason describe_no_neighbor(const Router& router, const Vf& vf, const Gid& address) {
  const auto format_partition = [](const Vf& owner) {
    return to_string(Pkey::limited(owner.policy.get_address_partition()));
  };
  std::string detail = "no port responds for that address in partition " + format_partition(vf);
  const std::vector<Vf*>& vfs = router.get_vfs().get_all();
  const auto owner = std::ranges::find_if(vfs, [&](const Vf* other) {
    return std::ranges::contains(other->policy.addresses, address);
  });
  if (owner != vfs.end()) {
    detail += fmt::format("; vf {} has it in partition {}", (*owner)->policy.name,
                          format_partition(**owner));
  }
  return {"no_neighbor", detail,
          "check the address, and that its owner is active in that partition; one of the two ports "
          "must be a full member"};
}

ReachReason describe_unreachable(const Router& router, const Vf& vf, const Gid& peer_gid,
                                 const ReachResult& reach) {
  const Port& port = router.get_port();
  using enum ReachResult::UnreachableReason;
  const auto describe_inactive_vf = [&](const char* reason, const Vf& inactive_vf) -> ReachReason {
    const std::string& name = inactive_vf.policy.name;
    return {reason, "vf " + name + " is " + describe_vf_state(inactive_vf, port),
            "see madtun vf show " + name + ", and madtun doctor"};
  };
  switch (reach.unreachable_reason) {
    case not_on_roce:
      return {"not_on_roce", "a RoCE port has no SA to query",
              "ping the peer from the VF's address, on the VF's VLAN", ReachReason::kUnknown};
    case no_partition:
      return {"no_partition", "vf " + vf.policy.name + " has no pkeys, so it is in no partition",
              "set its pkeys to the P_Key of its tenant's partition"};
    case vf_not_active:
      return describe_inactive_vf("vf_not_active", vf);
    case no_address:
      return {"no_address", "vf " + vf.policy.name + " has no usable IP address of that family",
              "add one to its addresses; if it has one, see madtun vf show " + vf.policy.name};
    case no_neighbor:
      return describe_no_neighbor(router, vf, peer_gid);
    case sa_silent:
      return {"sa_silent", fmt::format("the SA at LID {} does not answer", port.sm_lid.value()),
              std::string(kNoSmFix), ReachReason::kUnknown};
    case unknown_peer:
      return {
          "unknown_peer", "the SA has no port with that address",
          "check the address and the peer's link; if it is a VF, see madtun status on its host"};
    case peer_not_active:
      return describe_inactive_vf("peer_not_active", *reach.sibling);
    case both_limited:
      return describe_both_limited(port, vf, reach);
    case no_common_partition:
      return describe_no_common_partition(port, vf, reach);
    default:
      return {
          "no_route",
          "P_Key " + to_string(reach.pkey) + " would reach the peer, but the SA returns no path",
          "see the SM's log, and its routing and QoS policy"};
  }
}

// Whether the guest connects through an SR-IOV function, to which the router's rules do not apply.
bool connects_through_function(const Vf* vf) {
  return vf != nullptr && vf->policy.has_function() && vf->shares_guid();
}

// Appends the reasons for which CmRules refuses every REQ from or to `vf`.
void add_endpoint_reasons(const Router& router, const Vf& vf, std::vector<ReachReason>& reasons) {
  const std::string subject = "vf " + vf.policy.name;
  if (!vf.policy.classes[UMAD_CLASS_CM]) {
    reasons.push_back(
        {"class_not_allowed", subject + " may not use the CM class", "add \"cm\" to its classes"});
  }
  if (vf.shares_guid() && vf.policy.addresses.empty()) {
    reasons.push_back({"needs_alias",
                       subject + " shares the port's GUID, so it may only query and subscribe",
                       "set its guid to \"auto\", or set addresses and rdma_cm"});
  }
  const Reason capacity = router.get_connections().check_capacity(vf);
  if (capacity == Reason::too_many_connections) {
    reasons.push_back({"too_many_connections",
                       fmt::format("{} has reached its max_connections of {}", subject,
                                   vf.policy.max_connections),
                       "raise its max_connections"});
  } else if (capacity != Reason::none) {
    reasons.push_back({"over_memory_budget", subject + " has reached its share of memory",
                       "raise max_memory_mib"});
  }
}

// Appends the reasons for which a REQ from `vf` is not delivered to the peer's port or VF.
void add_route_reasons(const PortService& service, const Vf& vf, const ReachResult& reach,
                       std::vector<ReachReason>& reasons) {
  const Router& router = service.get_router();
  const CmOwnership ownership = router.get_cm_ownership();
  if (reach.peer_kind == ReachResult::PeerKind::local_port) {
    if (ownership == CmOwnership::shared) return;
    reasons.push_back({"peer_is_host",
                       "the address is the host's own, and the port's CM is not shared with it",
                       "install madtun-cm-dkms; or, to check another VF of this port, specify that "
                       "VF's GUID, GID or IP address"});
  } else if (reach.peer_kind == ReachResult::PeerKind::sibling) {
    if (reach.sibling == nullptr) return;
    const Partition partition = vf.policy.get_address_partition();
    if (vf.shares_guid() && partition &&
        reach.sibling->policy.get_address_partition() != partition) {
      reasons.push_back(
          {"no_address",
           fmt::format("vf {} connects only to IP addresses in partition {}, and vf {} "
                       "has none there",
                       vf.policy.name, to_string(Pkey::limited(partition)),
                       reach.sibling->policy.name),
           "set the peer's addresses and address_pkey"});
    }
    if (!router.get_port().is_roce()) return;
    const std::vector<Vlan>& vlans = vf.policy.vlans;
    if (std::ranges::find_first_of(vlans, reach.sibling->policy.vlans) != vlans.end()) return;
    reasons.push_back({"wrong_vlan", "vf " + reach.sibling->policy.name + " is on another VLAN",
                       "if they must communicate, set a common vlan"});
  } else if (ownership == CmOwnership::off || ownership == CmOwnership::taken) {
    const CmStatus status = service.get_cm_status();
    reasons.push_back({ownership == CmOwnership::off ? "cm_not_owned" : "cm_taken", status.detail,
                       status.suggested_fix});
  }
}

// Removes what the guest of `vf` could not learn from the SA. A peer to which it has no path is
// indistinguishable from an unused address, and another owner's VF from one on another host.
ReachResult redact_reach_result(ReachResult reach, const Port& port, const Vf& vf,
                                const ReachRequest& request, const VfScope& scope) {
  using enum ReachResult::UnreachableReason;
  using enum ReachResult::PeerKind;
  const bool is_peer_owned =
      reach.sibling != nullptr && scope.contains(reach.sibling->policy.instance);
  const ReachResult::UnreachableReason reason = reach.unreachable_reason;
  if (reason == none) {
    reach.peer_pkeys.clear();
    if (reach.peer_kind == sibling && !is_peer_owned) {
      reach.sibling = nullptr;
      reach.peer_kind = possible_alias;
    }
    // The SA may have chosen any alias of that LID.
    if (reach.peer_kind == possible_alias && request.peer.lid) reach.path.dgid = {};
    return reach;
  }
  if (is_peer_owned && reason != no_route) return reach;
  if (reason == no_partition || reason == vf_not_active || reason == no_address) return {reason};
  if (vf.inactive_reason == InactiveReason::pkey_missing) return {vf_not_active};
  if (port.is_roce()) return {not_on_roce};
  return {reason == sa_silent ? sa_silent : no_route};
}

// The reason for a missing path comes first, and is followed by those of CM.
std::vector<ReachReason> list_reasons(const PortService& service, const Vf& vf,
                                      const PeerAddress& peer, const ReachResult& reach,
                                      bool is_for_owner) {
  const Router& router = service.get_router();
  std::vector<ReachReason> reasons;
  if (is_for_owner && reach.unreachable_reason == ReachResult::UnreachableReason::no_route) {
    reasons.push_back(
        {"no_path", "no port with that address is visible in the VF's partitions",
         "check the address; for the cause, the host's operator can run this command"});
  } else if (reach.unreachable_reason != ReachResult::UnreachableReason::none) {
    reasons.push_back(describe_unreachable(router, vf, peer.gid.value_or(Gid()), reach));
  }
  for (const Vf* endpoint : {&vf, reach.sibling}) {
    if (!connects_through_function(endpoint)) continue;
    reasons.push_back({"sriov_function",
                       "vf " + endpoint->policy.name +
                           " connects through its SR-IOV function, which madtun does not control",
                       "see madtun doctor, and test the connection from its guest"});
    for (ReachReason& reason : reasons) reason.result = ReachReason::kUnknown;
    return reasons;
  }
  add_endpoint_reasons(router, vf, reasons);
  if (reach.sibling != nullptr && reach.sibling != &vf)
    add_endpoint_reasons(router, *reach.sibling, reasons);
  add_route_reasons(service, vf, reach, reasons);
  if (reach.peer_kind == ReachResult::PeerKind::possible_alias) {
    const bool needs_address = reach.is_ip_address || vf.shares_guid();
    const bool has_address = !vf.policy.addresses.empty();
    reasons.push_back(
        {"remote_alias",
         fmt::format("the address may be that of a VF at LID {}, and the SA has only the P_Keys of "
                     "its port",
                     reach.path.dlid.value()),
         fmt::format("on that host, run madtun reach for that VF and {}; the two VFs need a common "
                     "partition, in which one is a full member",
                     needs_address && has_address ? to_string(vf.policy.addresses.front())
                                                  : to_string(vf.view.guid)),
         ReachReason::kUnknown});
  }
  return reasons;
}

std::string format_reach_reply(const ReachRequest& request, const PortService& service,
                               const Vf* vf, ReachResult reach, const VfScope& scope) {
  if (vf == nullptr || !scope.contains(vf->policy.instance)) {
    return make_error_line(
        Failure(Failure::kNotFound, "vf " + request.vf + " was removed during the check"));
  }
  if (scope.is_restricted())
    reach = redact_reach_result(reach, service.get_router().get_port(), *vf, request, scope);
  ReachReply reply{
      .vf = request.vf,
      .peer = request.peer,
      .reasons = list_reasons(service, *vf, request.peer, reach, scope.is_restricted()),
      .vf_pkeys = vf->pkeys.get_preferred_keys(),
      .peer_pkeys = reach.peer_pkeys};
  if (reach.unreachable_reason == ReachResult::UnreachableReason::none)
    reply.path = make_path_status(reach);
  reply.reachable = reply.reasons.empty();
  if (reply.reachable) {
    reply.result = ReachReason::kYes;
  } else {
    const bool is_prevented =
        std::ranges::contains(reply.reasons, ReachReason::kNo, &ReachReason::result);
    reply.result = is_prevented ? ReachReason::kNo : ReachReason::kUnknown;
    reply.reason = reply.reasons.front().reason;
    reply.detail = reply.reasons.front().detail;
    reply.remedy = reply.reasons.front().remedy;
  }
  return make_result_line(reply);
}

}  // namespace

void handle_command(Daemon& daemon, const ReachRequest& request,
                    const ControlConnectionPtr& client) {
  const auto [service, vf] = daemon.get_vf(request.vf, client->scope);
  if (client->scope.is_restricted() && vf.has_owner_reach_check)
    throw Failure(Failure::kBusy, "another check of vf " + request.vf + " is running (limit 1)");
  const Router& router = service.get_router();
  const Port& port = router.get_port();
  const PeerAddress& peer = request.peer;
  ReachQuery query{
      .vf = vf.id, .lid = peer.lid.value_or(Lid()), .is_for_owner = client->scope.is_restricted()};
  if (!query.lid) query.gid = peer.guid ? port.make_gid(*peer.guid) : peer.gid.value_or(Gid());
  if (!is_unicast(query.lid) && (!query.gid.guid || query.gid.is_multicast()))
    throw std::runtime_error(
        fmt::format("invalid peer (lid {}, gid {}): expected a unicast LID or GID",
                    query.lid.value(), to_string(query.gid)));
  // `service` stays valid, because its router makes this call.
  query.on_result = [request, &service, weak_client = std::weak_ptr(client)](
                        const Vf* current_vf, const ReachResult& reach) {
    if (const ControlConnectionPtr requester = weak_client.lock())
      requester->send_final_line(
          format_reach_reply(request, service, current_vf, reach, requester->scope));
  };
  service.check_reach(query);
}

}  // namespace madtun
