#include "cli/described_mad.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

Gid get_first_gid(const VfStatus& vf) {
  return vf.gids.empty() ? Gid() : vf.gids.front().gid.value_or(Gid());
}

// Returns a default Sender for an unknown VF, which the service then reports.
Sender find_sender(const std::string& name, const ServiceStatus& status) {
  const auto vf = std::ranges::find(status.vfs, name, &VfStatus::name);
  if (vf == status.vfs.end()) return {};
  const auto port = std::ranges::find(status.ports, vf->port.value_or(""), &PortStatus::name);
  if (port == status.ports.end()) return {};
  Sender sender{port->link_layer == "ethernet",
                port->lid,
                port->sm_lid,
                get_first_gid(*vf),
                vf->pkeys,
                vf->addresses,
                vf->address_pkey.value_or(Pkey())};
  for (const VfStatus& other : status.vfs) {
    if (other.port == vf->port) sender.gids_on_port.push_back(get_first_gid(other));
  }
  return sender;
}

void print_explanation(const ExplainReply& reply) {
  std::println("{} {} {} from {}", reply.class_, reply.method, reply.attribute, reply.vf);
  for (const auto& [check, passed, detail] : reply.steps) {
    std::println("  {:12} {:4} {}", check, passed ? "ok" : "NO", detail);
  }
  std::println("verdict: {}{}", reply.verdict, reply.reason ? " " + *reply.reason : "");
  if (reply.reason) std::println("remedy: {}", reply.remedy.value_or("No setting changes this."));
  for (const std::string& deferred_check : reply.later) std::println("later: {}", deferred_check);
}

}  // namespace

int run_explain(const Invocation& invocation) {
  if (!invocation.has_option("vf")) throw UsageError("--vf must specify the VF that sends the MAD");
  const bool is_described = !invocation.operands.empty();
  if (std::ranges::count(
          std::array{is_described, invocation.has_option("hex"), invocation.has_option("file")},
          true) != 1) {
    throw UsageError("expected one of CLASS METHOD ATTRIBUTE, --hex and --file");
  }
  // The MAD is built once before the first request, so that a usage error needs no service.
  Mad mad = is_described ? build_mad(invocation, {}) : read_mad(invocation);
  const std::string vf = invocation.get_text("vf");
  const Sender sender = find_sender(vf, invocation.send_request(StatusRequest()));
  if (is_described) mad = build_mad(invocation, sender);
  const GuestAddress address = make_guest_address(invocation, sender, mad);
  const auto reply = invocation.send_request(ExplainRequest{vf, to_hex(to_bytes(address)), mad});
  if (invocation.print_json_if_requested(reply)) return 0;
  print_explanation(reply);
  const std::string peer = invocation.get_text(invocation.has_option("dgid") ? "dgid" : "lid");
  if (!reply.reason && !peer.empty() && !sender.is_roce && !is_smp_class(mad.header().mgmt_class))
    std::println("to check the path to that peer: madtun reach {} {}", vf, peer);
  return 0;
}

}  // namespace madtun
