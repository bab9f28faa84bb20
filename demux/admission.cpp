#include "demux/admission.hpp"

#include "mad/rdma_cm.hpp"
#include "mad/sa.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

constexpr uint8_t kMaxSl = 15;
constexpr uint32_t kMaxFlowLabel = 0xfffff;

// SA and PMA requests are sent with the port's default P_Key for any valid P_Key index: stock tools
// use index 0, and the SM and the switches usually have only the default P_Key.
bool uses_default_pkey(uint8_t mgmt_class) {
  return mgmt_class == UMAD_CLASS_SUBN_ADM || mgmt_class == UMAD_CLASS_PERF_MGMT;
}

Verdict check_format(const Mad& mad) {
  return is_well_formed(mad) ? allow() : refuse(Reason::malformed, Status::bad_version);
}

Verdict check_link(const Port& port, const Mad& mad) {
  const bool needs_sm = is_sa(mad.header()) || is_smp_class(mad.header().mgmt_class);
  return port.is_roce() && needs_sm ? refuse(Reason::not_on_roce, Status::unsupported) : allow();
}

// SMPs are allowed in every state, so that a guest can read that its port is down.
Verdict check_state(const Vf& vf, const Mad& mad) {
  return vf.is_usable || is_smp_class(mad.header().mgmt_class)
             ? allow()
             : refuse(Reason::vf_not_active, Status::busy);
}

Verdict translate_pkey(const Context& context, Outbound& out) {
  const uint8_t mgmt_class = out.mad.header().mgmt_class;
  if (is_smp_class(mgmt_class)) return allow();  // QP0 is not subject to P_Key checks.
  const VirtualPkeyIndex index = out.requester.address.pkey_index;
  if (index.value() >= out.vf.pkeys.get_table().size()) {
    return refuse(Reason::bad_pkey_index, Status::bad_value);
  }
  out.route.pkey = out.vf.pkeys.at(index);
  const bool has_no_partition = out.vf.policy.pkeys.empty();
  if (uses_default_pkey(mgmt_class) && (out.route.pkey || has_no_partition)) {
    out.route.pkey = context.tables.get_pkey(kDefaultPartition);
  } else if (has_no_partition) {
    return refuse(Reason::no_partition, Status::bad_value);
  }
  return out.route.pkey ? allow() : refuse(Reason::pkey_missing, Status::bad_value);
}

// The source GID is always from the VF's GID table. The router never adds a GRH.
Verdict translate_gid(Outbound& out) {
  if (out.requester.address.peer.has_grh == 0) return allow();
  out.route.local = out.vf.gids.at(out.requester.address.gid_index);
  return out.route.local.gid ? allow() : refuse(Reason::bad_gid_index, Status::bad_value);
}

bool is_valid_destination(const Port& port, uint8_t mgmt_class, const Peer& peer) {
  if (peer.sl > kMaxSl || peer.path_bits >> port.lmc != 0) return false;
  if (peer.has_grh != 0 && (is_smp_class(mgmt_class) || !peer.gid || peer.gid.is_multicast() ||
                            peer.flow_label > kMaxFlowLabel)) {
    return false;
  }
  if (port.is_roce()) return peer.has_grh != 0;
  return is_unicast(peer.lid) ||
         (mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE && peer.lid == kPermissiveLid);
}

// With Port::grh_required, the wire adds a GRH to MADs for the SA and for the port itself. For any
// other LID the destination GID is unknown. DiagnosticRules checks SMPs.
bool lacks_required_grh(const Port& port, uint8_t mgmt_class, const Peer& peer) {
  return port.grh_required && peer.has_grh == 0 && mgmt_class != UMAD_CLASS_SUBN_ADM &&
         !is_smp_class(mgmt_class) && !port.has_lid(peer.lid);
}

Verdict check_destination(const Context& context, Outbound& out) {
  const uint8_t mgmt_class = out.mad.header().mgmt_class;
  const Peer& peer = out.requester.address.peer;
  // Any other QP number would let a guest send to the UD QP of an unrelated application.
  if (peer.qp != get_class_qp(mgmt_class)) return refuse(Reason::wrong_qp, Status::bad_value);
  if (!is_valid_destination(context.port, mgmt_class, peer) ||
      lacks_required_grh(context.port, mgmt_class, peer)) {
    return refuse(Reason::bad_destination, Status::bad_value);
  }
  out.route.peer = peer;
  if (context.port.is_roce()) out.route.peer.lid = {};
  if (peer.has_grh == 0) out.route.peer.gid = {};
  return allow();
}

// ib_mad matches a response by comparing the request's source GID with the destination GID in the
// response's GRH. Over IPv4 those bytes are part of the IPv4 header, so it discards every response.
bool cannot_receive_response(const Port& port, const Outbound& out) {
  return port.is_roce() && is_ipv4(out.route.peer.gid) && !out.route.is_loopback &&
         out.mad.header().expects_response() && out.timeout != 0ms;
}

Verdict check_content(const Port& port, const ClassRules& rules, Outbound& out) {
  const Verdict verdict = rules.check_payload(out);
  return verdict.action == Action::forward && cannot_receive_response(port, out)
             ? refuse(Reason::ipv4_request, Status::unsupported)
             : verdict;
}

std::string describe_pkey(const Outbound& out) {
  if (is_smp_class(out.mad.header().mgmt_class)) return "An SMP has no P_Key.";
  return "The MAD is sent with P_Key " + to_string(out.route.pkey) + ".";
}

std::string describe_source(const Outbound& out) {
  const Gid& source = out.route.local.gid;
  return source ? "The source GID is " + to_string(source) + "." : "The MAD has no GRH.";
}

std::string describe_destination(const Outbound& out) {
  const Peer& peer = out.route.peer;
  if (peer.has_grh != 0) return "The destination GID is " + to_string(peer.gid) + ".";
  return "The destination LID is " + std::to_string(peer.lid.value()) + ".";
}

// `on_result` receives each check's name, its verdict, and the description of a pass, which is
// either a string or a function that formats one.
Verdict run_checks(const Context& context, const ClassRules& rules, Outbound& out, auto on_result) {
  Verdict verdict;
  const auto run_check = [&](std::string_view check, Verdict result, auto description) {
    on_result(check, result, description);
    verdict = result;
    return result.action == Action::forward;
  };
  const Mad& mad = out.mad;
  // A response uses the route of its request, so the address checks are skipped.
  (void)(run_check("format", check_format(mad), "The header and length are valid.") &&
         run_check("link", check_link(context.port, mad),
                   "The port's link layer has this class.") &&
         run_check("class", rules.check_permission(out.vf, mad),
                   "The VF may use this class and method.") &&
         run_check("state", check_state(out.vf, mad), "The VF's state allows the MAD.") &&
         (mad.header().is_response() ||
          (run_check("pkey", translate_pkey(context, out), describe_pkey) &&
           run_check("source", translate_gid(out), describe_source) &&
           run_check("destination", check_destination(context, out), describe_destination))) &&
         run_check("content", check_content(context.port, rules, out),
                   "The class's rules allow the payload."));
  return verdict;
}

}  // namespace

bool is_well_formed(const Mad& mad) {
  if (mad.size() < sizeof(MadHeader) || mad.header().base_version != UMAD_BASE_VERSION)
    return false;
  if (!mad.is_rmpp()) return mad.size() <= kMadSize;
  // Only whole RMPP messages are valid: the kernel handles the ACK, STOP and ABORT packets.
  return mad.size() >= get_rmpp_header_size(mad.header().mgmt_class) &&
         mad.view<RmppMad>().rmpp_type <= RmppMad::kData;
}

Verdict check_admission(const Context& context, const ClassRules& rules, Outbound& out) {
  return run_checks(context, rules, out, [](std::string_view, Verdict, auto) {});
}

// Checks the route and not the guest's indexes, which may now map to other P_Keys and GIDs.
Verdict recheck_admission(const ClassRules& rules, Outbound& out) {
  const MadHeader& header = out.mad.header();
  Route& route = out.route;
  if (const Verdict verdict = rules.check_permission(out.vf, out.mad); verdict.is_failure())
    return verdict;
  if (const Verdict verdict = check_state(out.vf, out.mad); verdict.is_failure()) return verdict;
  if (!is_smp_class(header.mgmt_class) && !uses_default_pkey(header.mgmt_class)) {
    const Pkey vf_pkey = out.vf.pkeys.get_pkey(route.pkey.partition());
    if (!vf_pkey) return refuse(Reason::foreign_partition, Status::bad_value);
    if (!vf_pkey.is_full()) route.pkey = vf_pkey;
  }
  if (route.peer.has_grh != 0 && !out.vf.gids.find_index(route.local.gid, route.local.vlan)) {
    return refuse(Reason::bad_gid_index, Status::bad_value);
  }
  // Responses and CM messages were checked by their IDs, which have since been rewritten.
  return header.expects_response() ? rules.check_payload(out) : allow();
}

Explanation explain_admission(const Context& context, const ClassRules& rules, Outbound& out) {
  Explanation result;
  const auto on_result = [&](std::string_view check, Verdict verdict, auto description) {
    std::string& detail =
        result.steps.emplace_back(Explanation::Step{check, !verdict.is_failure()}).detail;
    if (verdict.is_failure()) {
      detail = get_reason_info(verdict.reason).meaning;
    } else if (verdict.action == Action::consume) {
      detail = "The service consumes the MAD and does not forward it.";
    } else if constexpr (std::invocable<decltype(description), const Outbound&>) {
      detail = description(out);
    } else {
      detail = description;
    }
  };
  result.verdict = run_checks(context, rules, out, on_result);
  if (should_send(result.verdict)) rules.explain(out, result);
  if (result.verdict.action == Action::forward) {
    result.later_decisions.emplace_back(
        "The MAD is queued if the VF exceeds its `rate` or `window`.");
  }
  return result;
}

}  // namespace madtun
