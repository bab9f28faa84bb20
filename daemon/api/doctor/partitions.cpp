// The checks of P_Keys. No suggested fix changes the membership of another port.
#include <fmt/format.h>

#include <algorithm>

#include "daemon/api/doctor/checks.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

constexpr Pkey kFullDefaultKey = Pkey::full(kDefaultPartition);
constexpr Pkey kLimitedDefaultKey = Pkey::limited(kDefaultPartition);

bool has_pkey(const Port& port, Pkey pkey) { return std::ranges::count(port.pkeys, pkey) != 0; }

// Every host is intended to be visible to a VF with an open SA or with diagnostics.
bool is_tenant(const Vf& vf) { return !vf.policy.sa_is_open && !vf.policy.may_diagnose; }

// Returns the port's P_Keys other than those of the default partition, as a clause of a fix.
std::string describe_tenant_pkeys(const Port& port) {
  std::vector<std::string> pkeys;
  for (const Pkey pkey : port.pkeys) {
    if (pkey && pkey.partition() != kDefaultPartition) pkeys.push_back(to_string(pkey));
  }
  if (pkeys.empty()) return "the port has none yet, and madtun doctor then prints the SM's line";
  return fmt::format("the port has {}", fmt::join(pkeys, ", "));
}

std::string format_default_key_fix(Pkey pkey) {
  return fmt::format("remove {} from its pkeys, and keep or add the P_Key of its own partition",
                     to_string(pkey));
}

// Other ports' memberships are not queried. If this port is a limited member of the default
// partition, the other hosts can still be full members, so the result is unknown.
void check_isolation(const Router& router, const CheckReporter& reporter) {
  constexpr size_t kMaxListedTenants = 8;
  std::vector<std::string> names;
  size_t tenant_count = 0;
  for (const Vf* vf : router.get_vfs().get_all()) {
    if (!is_tenant(*vf) || !vf->pkeys.has_partition(kDefaultPartition)) continue;
    if (++tenant_count <= kMaxListedTenants) names.push_back("vf " + vf->policy.name);
  }
  if (tenant_count == 0) return;
  if (tenant_count > names.size())
    names.push_back(fmt::format("and {} more", tenant_count - names.size()));
  const std::string tenants = fmt::format("{} {} the default P_Key", fmt::join(names, ", "),
                                          tenant_count == 1 ? "holds" : "hold");
  if (!has_pkey(router.get_port(), kFullDefaultKey)) {
    return reporter.add("isolation", CheckResult::kUnknown,
                        tenants +
                            ", which a tenant does not need; it exposes every host that is a full "
                            "member of that partition, and other hosts are not checked");
  }
  reporter.add("isolation", CheckResult::kWarning,
               tenants +
                   ", and the port is a full member of that partition; if every host is, as with "
                   "OpenSM's default ALL=full, the key exposes every host",
               "set each tenant's pkeys without 0x7fff and 0xffff; for a key that the port lacks, "
               "madtun doctor then prints the SM's line");
}

}  // namespace

// Without partitions.conf, OpenSM makes every port a full member of the default partition. With the
// file, it does not.
std::string format_partition_fix(Guid guid, Pkey pkey, bool has_addresses) {
  const Partition partition = pkey.partition();
  const std::string name =
      partition == kDefaultPartition ? "Default" : fmt::format("p{:04x}", partition.value());
  return fmt::format(
      "add a last line to the SM's partitions.conf (a new file must begin with "
      "\"Default=0x7fff, ipoib : ALL=full ;\"), and send it SIGHUP: {}={:#06x}{} : {}={} ;",
      name, partition.value(), has_addresses ? ", ipoib" : "", to_string(guid),
      pkey.is_full() ? "full" : "limited");
}

void PartitionChecks::check_port(const Router& router, const CheckReporter& reporter) {
  requesters_.clear();
  address_partitions_.clear();
  for (const Vf* vf : router.get_vfs().get_all()) {
    address_partitions_.insert(vf->policy.get_address_partition());
    for (const Pkey pkey : vf->policy.pkeys) requesters_.try_emplace(pkey.value(), vf->policy.name);
  }
  const Port& port = router.get_port();
  if (!port.is_active() || port.is_roce()) return;
  if (!has_pkey(port, kFullDefaultKey) && !has_pkey(port, kLimitedDefaultKey)) {
    reporter.add("partition", CheckResult::kProblem,
                 "the port lacks the default P_Key, which SA requests use",
                 format_membership_fix(port, kLimitedDefaultKey));
  }
  check_isolation(router, reporter);
}

void PartitionChecks::check_vf(const Port& port, const Vf& vf,
                               const CheckReporter& reporter) const {
  if (vf.policy.pkeys.empty() && !port.is_roce()) {
    // A VF that is not a tenant can use its open SA or its diagnostics without a partition.
    reporter.add("partition", is_tenant(vf) ? CheckResult::kProblem : CheckResult::kWarning,
                 "the VF has no pkeys, so it is in no partition and reaches no other port",
                 "set its pkeys to the P_Key of its own partition; " + describe_tenant_pkeys(port));
  }
  for (const Pkey pkey : vf.policy.pkeys) check_key(port, vf, pkey, reporter);
  if (vf.policy.may_diagnose && !port.is_roce()) check_monitor(port, vf, reporter);
}

std::string PartitionChecks::format_port_fix(const Port& port, Pkey pkey) const {
  return format_partition_fix(port.guid, pkey, address_partitions_.contains(pkey.partition()));
}

// OpenSM applies the last line that names a port, so the fixes for all VFs must give the same line.
std::string PartitionChecks::format_membership_fix(const Port& port, Pkey pkey) const {
  const Pkey full = Pkey::full(pkey.partition());
  if (!pkey.is_full() && !requesters_.contains(full.value())) return format_port_fix(port, pkey);
  const auto limited = requesters_.find(Pkey::limited(pkey.partition()).value());
  if (limited == requesters_.end()) return format_port_fix(port, full);
  return "if vf " + limited->second + ", whose key is limited, may send as a full member too, " +
         format_port_fix(port, full);
}

void PartitionChecks::check_key(const Port& port, const Vf& vf, Pkey pkey,
                                const CheckReporter& reporter) const {
  const Partition partition = pkey.partition();
  const Pkey full = Pkey::full(partition);
  const std::string key = "P_Key " + to_string(pkey);
  if (has_pkey(port, pkey))
    return reporter.add("partition", CheckResult::kOk, "the port holds " + key);
  // More rights in the default partition would expose more hosts to a tenant.
  const bool is_tenant_default_key = partition == kDefaultPartition && is_tenant(vf);
  if (!has_pkey(port, full)) {
    std::string suggested_fix = format_membership_fix(port, pkey);
    if (is_tenant_default_key) {
      suggested_fix = format_default_key_fix(pkey) + "; only if every host may be visible to it, " +
                      suggested_fix;
    }
    return reporter.add("partition", CheckResult::kProblem,
                        has_pkey(port, Pkey::limited(partition))
                            ? key + " is full, but the port is a limited member"
                            : "the port lacks " + key,
                        port.is_roce() ? std::string(kRocePkeyFix) : suggested_fix);
  }
  std::string suggested_fix =
      "if the host need not reach limited members itself, " + format_port_fix(port, pkey);
  if (port.is_roce()) {
    suggested_fix = "RoCE has only the full key; use 0xffff";
  } else if (is_tenant_default_key) {
    suggested_fix = format_default_key_fix(pkey);
  } else if (const auto other = requesters_.find(full.value()); other != requesters_.end()) {
    suggested_fix = "vf " + other->second +
                    " needs the port's full key, so move this VF to another " +
                    "port, or if it may be a full member, use " + to_string(full);
  }
  // Full membership of the default partition is OpenSM's default, so it is only a warning.
  reporter.add("membership",
               partition == kDefaultPartition ? CheckResult::kWarning : CheckResult::kProblem,
               key +
                   " is limited, but the port can only send as a full member, so the VF reaches "
                   "other hosts' limited members",
               suggested_fix);
}

// The tools resolve a GUID to a LID with a path query, and PMA requests are sent with the port's
// default P_Key.
void PartitionChecks::check_monitor(const Port& port, const Vf& vf,
                                    const CheckReporter& reporter) const {
  const bool has_key =
      vf.policy.sa_is_open || std::ranges::count(vf.policy.pkeys, kFullDefaultKey) != 0;
  if (!has_key) {
    reporter.add("diagnostics", CheckResult::kWarning,
                 "a tool that is given a GUID, such as perfquery -G, finds only the ports that the "
                 "VF's pkeys reach",
                 "to monitor every port, put 0xffff in its pkeys, instead of any 0x7fff");
  } else if (vf.policy.sa_is_open && !has_pkey(port, kFullDefaultKey)) {
    reporter.add("diagnostics", CheckResult::kWarning,
                 "the port is a limited member of the default partition, so the VF reaches the "
                 "counters of full members only",
                 format_membership_fix(port, kFullDefaultKey));
  }
}

}  // namespace madtun
