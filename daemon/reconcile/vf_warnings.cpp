#include "daemon/reconcile/vf_warnings.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include "config/value.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

// Free slots go to the unregistered VFs in the order of their IDs. Returns the ID of the first VF
// that gets none, or VfId::none if there is no such VF or the table is unknown.
VfId find_first_vf_without_slot(const Router& router) {
  const std::vector<Guid>& table = router.get_guid_table();
  if (table.empty()) return VfId::none;
  const std::set<Guid> registered_guids(table.begin(), table.end());
  auto free_count =
      std::ranges::count_if(table, [&](Guid guid) { return !guid || router.is_releasing(guid); });
  for (const Vf* vf : router.get_vfs().get_all()) {
    const Guid guid = vf->identity.guid;
    const bool has_slot = guid && registered_guids.contains(guid) && !router.is_releasing(guid);
    if (!vf->shares_guid() && vf->policy.gids.empty() && !has_slot && free_count-- == 0)
      return vf->id;
  }
  return VfId::none;
}

std::vector<std::string> list_missing_pkeys(const Vf& vf) {
  std::vector<std::string> missing_pkeys;
  for (const auto [requested, actual] : std::views::zip(vf.policy.pkeys, vf.pkeys.get_table())) {
    if (requested != actual) missing_pkeys.push_back(to_string(requested));
  }
  return missing_pkeys;
}

}  // namespace

std::vector<std::string> collect_vf_warnings(const std::set<std::string>& names,
                                             const PortSet& ports, Worker& worker) {
  std::vector<std::string> warnings;
  std::map<const PortService*, VfId> first_without_slot;
  worker.for_each_on_loop(names, [&](const std::string& name) {
    const auto location = ports.find_vf(name);
    if (!location) return;
    const auto& [port, vf] = *location;
    const Router& router = port.get_router();
    const std::string port_subject = "vf " + name + ": port " + port.get_config().name;
    if (vf.policy.pkeys.empty()) {
      warnings.push_back("vf " + name + " has no pkeys, so it is in no partition and reaches " +
                         "nothing; set pkeys to the P_Key of its tenant's partition");
    }
    if (vf.policy.rdma_cm && !port.get_cm_status().suggested_fix.empty())
      warnings.push_back(port_subject + ": " + port.get_cm_status().to_string());
    // The tables of a port that is not active have yet to be programmed.
    if (!router.get_port().is_active()) return;
    if (const auto missing_pkeys = list_missing_pkeys(vf); !missing_pkeys.empty()) {
      warnings.push_back(port_subject + " lacks the membership " +
                         join_strings(missing_pkeys, ", ") +
                         "; add the port to that partition at the subnet manager, or change pkeys");
    }
    if (vf.shares_guid() || !vf.policy.gids.empty() || vf.identity.is_confirmed) return;
    if (!first_without_slot.contains(&port))
      first_without_slot[&port] = find_first_vf_without_slot(router);
    if (const VfId first = first_without_slot[&port]; first != VfId::none && vf.id >= first) {
      warnings.push_back(port_subject + " has no free GUID slot, so the VF stays pending; " +
                         std::string(kGuidTableFullFix));
    }
  });
  return warnings;
}

}  // namespace madtun
