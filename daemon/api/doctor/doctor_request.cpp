// The checks of `madtun doctor` that need the service. They read its state and send no MAD.
#include <fmt/format.h>

#include <algorithm>

#include "daemon/api/doctor/checks.hpp"
#include "daemon/api/doctor/storage.hpp"
#include "daemon/api/requests.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

// Runs the checks of a port, or of one of its VFs.
class PortChecks {
 public:
  PortChecks(const PortService& service, PartitionChecks& partitions, CheckResults& results)
      : results_(results),
        service_(service),
        router_(service.get_router()),
        port_(router_.get_port()),
        partitions_(partitions) {}

  void check_port() {
    subject_ = "port " + service_.get_config().name;
    const bool is_up =
        check_device(service_.get_port_name().to_string(), service_.get_wire_error()) &&
        check_link();
    if (is_up && !port_.is_roce() && check_sm())
      check_sa_trust(router_.get_sa_trust(), get_reporter());
    partitions_.check_port(router_, get_reporter());
    check_capacity();
    check_unowned_aliases(router_, get_reporter());
    check_cm();
  }

  void check_vf(const Vf& vf) {
    subject_ = "vf " + vf.policy.name;
    check_function(service_.get_identity(), port_, vf, get_reporter());
    if (!vf.policy.has_function() || !vf.policy.gids.empty()) check_identity(vf);
    if (!port_.is_active()) return;
    if (!port_.is_roce() && !vf.shares_guid() && vf.get_gid()) check_alias(vf);
    partitions_.check_vf(port_, vf, get_reporter());
    if (vf.policy.rdma_cm && !vf.policy.tos && port_.is_default_tos_unknown) {
      report("tos", CheckResult::kWarning,
             "default_roce_tos cannot be read through /dev/infiniband/rdma_cm, so the ToS is 0",
             "load rdma_ucm and restart madtund, or set tos");
    }
    if (vf.policy.rdma_cm && router_.get_cm_ownership() == CmOwnership::off) {
      report("cm", CheckResult::kWarning,
             "the VF has rdma_cm, but can connect only to the port's other VFs",
             service_.get_cm_status().suggested_fix);
    }
  }

 private:
  // Returns whether the check passed, as do the checks that others depend on.
  bool report(const char* check, const std::string& result, std::string detail,
              std::string_view suggested_fix = {}) {
    get_reporter().add(check, result, std::move(detail), suggested_fix);
    return result == CheckResult::kOk;
  }
  CheckReporter get_reporter() { return {results_, subject_}; }

  bool check_device(const std::string& device, const std::string& wire_error) {
    if (!wire_error.empty() || port_ == Port()) {
      const std::string error = wire_error.empty() ? device + " is no longer present" : wire_error;
      return report("device", CheckResult::kProblem, error, "see the kernel's log (dmesg)");
    }
    if (port_.is_roce() && port_.is_active() && port_.gids.empty()) {
      return report(
          "device", CheckResult::kProblem, "the GID table of " + device + " cannot be read",
          "load ib_uverbs, grant madtund access to /dev/infiniband/uverbs*, and restart it");
    }
    return report("device", CheckResult::kOk, "madtund has " + device + " open");
  }

  bool check_link() {
    if (port_.state == LinkState::down || (port_.is_roce() && !port_.is_active())) {
      return report("link", CheckResult::kProblem, "the link is down", kLinkDownFix);
    }
    return report("link", CheckResult::kOk, "the link is up");
  }

  bool check_sm() {
    if (!port_.is_active()) {
      return report("sm", CheckResult::kProblem, "no SM has brought the port up", kNoSmFix);
    }
    const std::string sm = fmt::format("the SM at LID {}", port_.sm_lid.value());
    if (router_.is_sm_silent()) {
      return report("sm", CheckResult::kProblem, sm + " does not answer", kNoSmFix);
    }
    if (!router_.get_sa_trust().is_hardened && router_.get_guid_table().empty())
      return report("sm", CheckResult::kUnknown, sm + " has not responded yet");
    return report("sm", CheckResult::kOk, sm + " has answered");
  }

  void check_capacity() {
    const std::vector<Guid>& table = router_.get_guid_table();
    if (!table.empty())
      check_guid_capacity(std::ranges::count(table, Guid()), table.size(), get_reporter());
  }

  bool check_cm() {
    const CmStatus status = service_.get_cm_status();
    if (status.is_fault)
      return report("cm", CheckResult::kProblem, status.detail, status.suggested_fix);
    return report("cm", CheckResult::kOk, status.to_string());
  }

  bool check_identity(const Vf& vf) {
    if (vf.inactive_reason == InactiveReason::duplicate_guid && router_.is_awaiting_handover(vf)) {
      return report(
          "identity", CheckResult::kWarning, "a guest has attached, but another port has its GUID",
          "if the guest is migrating to this host, wait for that to end; otherwise remove "
          "the GUID from the port that holds it");
    }
    const VfStateInfo& state_info = get_vf_state_info(vf.inactive_reason);
    switch (vf.inactive_reason) {
      case InactiveReason::none:
      case InactiveReason::pkey_missing:
        return report("identity", CheckResult::kOk, "the GID is " + to_string(vf.get_gid()));
      case InactiveReason::link_down:
      case InactiveReason::no_sm:
      case InactiveReason::registering:
        return report("identity", CheckResult::kUnknown, describe_vf_state(vf, port_));
      case InactiveReason::suspended:
        return report("identity", CheckResult::kWarning, std::string(state_info.cause),
                      state_info.suggested_fix);
      case InactiveReason::guid_table_full:
        return report("guid_capacity", CheckResult::kProblem, std::string(state_info.cause),
                      state_info.suggested_fix);
      case InactiveReason::duplicate_guid:
      case InactiveReason::guid_refused:
      case InactiveReason::guid_ignored:
      case InactiveReason::sa_key_missing:
      case InactiveReason::sa_key_wrong:
        return report("identity", CheckResult::kProblem, std::string(state_info.cause),
                      state_info.suggested_fix);
      case InactiveReason::host_address:
        return report("identity", CheckResult::kProblem, "it has the host's primary address",
                      describe_vf_state(vf, port_));
      case InactiveReason::address_missing:
        return report("identity", CheckResult::kProblem, "the VF has no address",
                      describe_vf_state(vf, port_));
      case InactiveReason::ipoib_group_refused:
        return report("identity", CheckResult::kProblem, "peers cannot resolve its addresses",
                      describe_vf_state(vf, port_) + format_ipoib_fix(vf));
      case InactiveReason::duplicate_address:
      case InactiveReason::ipoib_qp_failed:
        return report("identity", CheckResult::kProblem, "peers cannot resolve its addresses",
                      describe_vf_state(vf, port_));
      case InactiveReason::function_missing:
      case InactiveReason::function_unusable:
      case InactiveReason::function_guid_zero:
      case InactiveReason::function_guid_changed:
      case InactiveReason::function_vlan_changed:
      case InactiveReason::function_mac_missing:
      case InactiveReason::function_spoof_check_off:
      case InactiveReason::function_link_disabled:
      case InactiveReason::function_needs_rebind:
      case InactiveReason::function_guid_unknown:
      case InactiveReason::function_pkey_missing:
        return false;  // check_function() reports these.
      case InactiveReason::wrong_link_layer:
        break;
    }
    return report(
        "identity", CheckResult::kProblem, "the VF is configured for another link layer",
        port_.is_roce() ? "set gids, which RoCE requires" : "remove its gids, which are for RoCE");
  }

  // The line retains the port's membership type. It is empty if the broadcast group exists.
  std::string format_ipoib_fix(const Vf& vf) const {
    if (vf.address_status.broadcast_group.mgid) return "";
    const Pkey full = Pkey::full(vf.policy.get_address_partition());
    const Pkey pkey = std::ranges::contains(port_.pkeys, full) ? full : vf.view.ip_interface.pkey;
    return "; for the flag, " + format_partition_fix(port_.guid, pkey, /*has_addresses=*/true);
  }

  // The SM programs the adapter after the SA has responded, and the kernel sends no event for that.
  // A new alias therefore appears only when the port is next read.
  void check_alias(const Vf& vf) {
    constexpr Duration kAliasAppearTimeout = 6s;
    const std::optional<bool> is_in_adapter = is_gid_in_adapter(vf.get_gid());
    if (is_in_adapter != false || Clock::now() >= vf.gid_change_time + kAliasAppearTimeout)
      return check_adapter(is_in_adapter, get_reporter());
    report("adapter", CheckResult::kUnknown,
           "the alias is new, and the adapter does not show it yet");
  }

  // An adapter always holds the port's own GID, so an empty table means that the read failed.
  std::optional<bool> is_gid_in_adapter(const Gid& gid) const {
    if (port_.gids.empty()) return std::nullopt;
    return std::ranges::count(port_.gids, gid, &GidEntry::gid) != 0;
  }

  CheckResults& results_;
  const PortService& service_;
  const Router& router_;
  const Port& port_;
  PartitionChecks& partitions_;
  std::string subject_;
};

}  // namespace

CheckResults handle_query(const SnapshotReader& reader, const DoctorRequest& /*request*/) {
  CheckResults results;
  check_state_writes(results);
  PartitionChecks partitions;
  reader.visit_vfs(
      {.before_vfs = [&](auto& port) { PortChecks(port, partitions, results).check_port(); },
       .on_vf = [&](auto& port, auto& vf) { PortChecks(port, partitions, results).check_vf(vf); }});
  const auto config = reader.get_config();
  for (const auto& [name, errors] : config->invalid_vfs) {
    CheckReporter{results, "vf " + name}.add(
        "configuration", CheckResult::kProblem,
        "the stored VF is set aside: " + join_error_lines(errors),
        "correct it with madtun vf set, or delete it with madtun vf del");
  }
  return results;
}

}  // namespace madtun
