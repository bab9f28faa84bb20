#include "demux/smp/diagnostic_rules.hpp"

#include <algorithm>
#include <bit>

#include "mad/smp.hpp"

namespace madtun {
namespace {

// A Get of a vendor attribute can have side effects. ibnetdiscover requires only MlnxExtPortInfo.
bool is_side_effect_free(const MadHeader& header) {
  return !is_smp_class(header.mgmt_class) || header.attr_id < UMAD_SM_ATTR_VENDOR_MASK ||
         header.attr_id == UMAD_SM_ATTR_MLNX_EXT_PORT_INFO;
}

// The first hop of a directed route that starts here must be `port_number`. The kernel discards any
// other SMP, and logs a line for each.
bool has_valid_route(const Mad& mad, uint8_t port_number) {
  const auto& [smp, initial_path, return_path] = mad.view<DirectedRouteSmp>();
  if (smp.header.mgmt_class != UMAD_CLASS_SUBN_DIRECTED_ROUTE || smp.dr_slid != kPermissiveLid)
    return true;
  if (smp.get_hop_ptr() != 0 || smp.get_hop_cnt() >= UMAD_SMP_MAX_HOPS) return false;
  return smp.get_hop_cnt() == 0 ? smp.dr_dlid == kPermissiveLid : initial_path[1] == port_number;
}

Mad make_table_response(const Vf& vf, Mad mad) {
  const std::vector<Pkey>& pkeys = vf.view.pkeys;
  const bool is_pkey_table = mad.header().attr_id == UMAD_SM_ATTR_PKEY_TABLE;
  const size_t block = is_pkey_table ? mad.header().attr_mod & 0xffff : +mad.header().attr_mod;
  const size_t first_index = block * kPkeysPerBlock;
  const bool exists = is_pkey_table ? first_index < pkeys.size() : block == 0;
  mad.convert_to_response(exists ? Status::ok : Status::bad_value);
  mad.view<Smp<>>().data = {};
  if (exists && is_pkey_table) {
    std::copy_n(&pkeys[first_index], std::min(pkeys.size() - first_index, kPkeysPerBlock),
                mad.view<Smp<PkeyBlock>>().data.begin());
  } else if (exists) {
    mad.view<Smp<GuidBlock>>().data[0] = vf.view.guid;
  }
  return mad;
}

// The VF's P_Key and GUID tables exist only in the router. The other attributes are virtualised
// copies of the physical port's attributes in `sma`.
Mad make_local_response(const Vf& vf, const SmaAttributes& sma, Mad mad) {
  mad.view<Smp<>>().mkey = 0;
  switch (mad.header().attr_id) {
    case UMAD_SM_ATTR_NODE_DESC:
      mad.view<Smp<>>().data = sma.node_description;
      break;
    case UMAD_SM_ATTR_NODE_INFO:
      mad.view<Smp<>>().data = sma.node_info;
      virtualise_attribute(mad.view<Smp<NodeInfo>>().data, vf.view);
      break;
    case UMAD_SM_ATTR_PORT_INFO: {
      PortInfo& port = mad.view<Smp<PortInfo>>().data = std::bit_cast<PortInfo>(sma.port_info);
      port.mkey = 0;
      update_port_info(port, vf.view);
      virtualise_attribute(port, vf.view);
      break;
    }
    default:
      return make_table_response(vf, std::move(mad));
  }
  mad.convert_to_response(Status::ok);
  return mad;
}

}  // namespace

bool DiagnosticRules::is_for_local_port(const Mad& mad, const Peer& peer) const {
  const auto& smp = mad.view<Smp<>>();
  if (smp.header.mgmt_class == UMAD_CLASS_SUBN_LID_ROUTED) return context_.port.has_lid(peer.lid);
  return smp.header.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE && smp.get_hop_cnt() == 0 &&
         smp.dr_slid == kPermissiveLid && smp.dr_dlid == kPermissiveLid &&
         peer.lid == kPermissiveLid;
}

Verdict DiagnosticRules::check_permission(const Vf& /*vf*/, const Mad& mad) const {
  const MadHeader& header = mad.header();
  if (header.is_response()) return drop(Reason::unsolicited_response);
  if (header.method != UMAD_METHOD_GET || !is_side_effect_free(header))
    return refuse(Reason::fabric_write, Status::unsupported);
  return header.status == 0 ? allow() : refuse(Reason::malformed, Status::bad_value);
}

Verdict DiagnosticRules::check_payload(Outbound& out) const {
  const MadHeader& header = out.mad.header();
  if (!has_valid_route(out.mad, context_.policy.number))
    return refuse(Reason::bad_destination, Status::bad_value);
  if (is_virtual_attribute_query(out)) return allow(Action::answer);
  if (!out.vf.policy.may_diagnose) return refuse(Reason::diagnostics_off, Status::unsupported);
  if (!out.vf.is_usable) return refuse(Reason::vf_not_active, Status::busy);
  if (!is_smp_class(header.mgmt_class)) return allow();
  if (!context_.port.can_send_smps()) return refuse(Reason::bad_destination, Status::unsupported);
  // An SM treats an SMInfo query with data as a message from another SM, so the data is cleared.
  if (header.attr_id == UMAD_SM_ATTR_SM_INFO) out.mad.view<Smp<>>().data = {};
  return allow();
}

bool DiagnosticRules::is_virtual_attribute_query(const Outbound& out) const {
  if (!is_for_local_port(out.mad, out.route.peer)) return false;
  const MadHeader& header = out.mad.header();
  if (header.attr_id == UMAD_SM_ATTR_PORT_INFO) {
    // The attribute modifier can select another port of the adapter, which is not part of the VF.
    const auto requested_port = static_cast<uint8_t>(header.attr_mod);
    return requested_port == 0 || requested_port == context_.policy.number;
  }
  constexpr uint16_t kAttributes[] = {UMAD_SM_ATTR_NODE_DESC, UMAD_SM_ATTR_NODE_INFO,
                                      UMAD_SM_ATTR_PKEY_TABLE, UMAD_SM_ATTR_GUID_INFO};
  return std::ranges::contains(kAttributes, uint16_t{header.attr_id});
}

Verdict DiagnosticRules::send(Outbound& out) {
  if (!is_virtual_attribute_query(out)) return transaction_manager_.forward_request(out);
  Mad response = make_local_response(out.vf, context_.port.sma, out.mad);
  return transaction_manager_.deliver_response(out.requester, response, nullptr, Action::answer);
}

void DiagnosticRules::explain(const Outbound& out, Explanation& explanation) const {
  if (!is_smp_class(out.mad.header().mgmt_class)) return ClassRules::explain(out, explanation);
  explanation.later_decisions.emplace_back(
      is_virtual_attribute_query(out)
          ? "The service responds from the stored attributes of the VF and its port."
          : "A response from the VF's port is virtualised. Keys are cleared.");
}

// The local port is identified by the GUID or LID in the response, not by the route: discovery also
// reaches it through the switch, and must get the same node on both routes.
Verdict DiagnosticRules::on_response(const Transaction& transaction, Inbound& in) {
  const MadHeader& header = in.mad.header();
  const Port& view = in.event.vf->view;
  // Diagnostics may have been disabled after the request was sent.
  if (!in.event.vf->policy.may_diagnose) return drop(Reason::diagnostics_off);
  if (is_smp_class(header.mgmt_class)) {
    in.mad.view<Smp<>>().mkey = 0;
    if (header.attr_id == UMAD_SM_ATTR_SM_INFO) in.mad.view<Smp<SmInfo>>().data.sm_key = 0;
    if (header.attr_id == UMAD_SM_ATTR_NODE_INFO) {
      NodeInfo& node = in.mad.view<Smp<NodeInfo>>().data;
      if (node.port_guid == context_.port.guid) virtualise_attribute(node, view);
    }
    if (header.attr_id == UMAD_SM_ATTR_PORT_INFO) {
      PortInfo& port = in.mad.view<Smp<PortInfo>>().data;
      port.mkey = 0;
      if (port.lid && port.lid == view.lid) virtualise_attribute(port, view);
    }
  }
  return transaction_manager_.deliver_response(transaction.requester, in.mad, &in.event);
}

}  // namespace madtun
