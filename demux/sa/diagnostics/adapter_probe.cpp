#include "demux/sa/diagnostics/adapter_probe.hpp"

#include <algorithm>
#include <ranges>

#include "mad/sa_records.hpp"

namespace madtun {
namespace {

constexpr Duration kProbeStepTimeout = 6s;
constexpr int kProbeRetryCount = 2;

}  // namespace

void AdapterProbe::start_probe() {
  if (task_.is_running()) return;
  result_ = {.is_running = context_.has_sa()};
  if (result_.is_running) (task_ = run_probe()).start();
}

Task<bool> AdapterProbe::wait_until(std::move_only_function<bool()> predicate) {
  return port_changed_.wait_until(std::move(predicate), context_.now + kProbeStepTimeout);
}

Task<> AdapterProbe::run_probe() {
  result_.trust = co_await trust_detector_.detect_trust(context_.now + kProbeStepTimeout);
  if (result_.trust) {
    const Guid temporary_alias = allocator_.add_temporary_alias();
    if (const Guid alias = co_await wait_for_registration()) co_await test_alias(alias);
    allocator_.remove_temporary_alias();
    const auto is_released = [&] { return !allocator_.is_retired(temporary_alias); };
    result_.is_released = co_await wait_until(is_released);
  }
  result_.is_running = false;
}

Task<Guid> AdapterProbe::wait_for_registration() {
  Identity identity;
  const auto has_result = [&] {
    identity = reconciler_.get_identity(*allocator_.find_alias(AliasAllocator::kTemporaryId));
    return identity.inactive_reason != InactiveReason::registering;
  };
  co_await wait_until(has_result);
  const std::vector<Guid>& table = reconciler_.get_table();
  result_.slot_count = table.size();
  result_.free_slot_count = std::ranges::count(table, Guid()) + (identity.is_confirmed ? 1 : 0);
  result_.alias_error = identity.inactive_reason;
  if (identity.inactive_reason == InactiveReason::guid_table_full) {
    for (const Guid guid : table | std::views::drop(1)) {
      result_.uses_vf_alias = context_.vfs.find_by_gid(context_.port.make_gid(guid)) != nullptr;
      if (result_.uses_vf_alias) co_return guid;
    }
  }
  co_return identity.is_confirmed ? identity.guid : Guid();
}

Task<> AdapterProbe::test_alias(Guid alias) {
  tested_gid_ = context_.port.make_gid(alias);
  // The SM programs the adapter only after the SA has responded. An adapter always has the port's
  // own GID, so an empty table is one that cannot be read.
  const auto may_be_in_adapter = [this] {
    const std::vector<GidEntry>& gids = context_.port.gids;
    if (!gids.empty())
      result_.is_in_adapter = std::ranges::contains(gids, tested_gid_, &GidEntry::gid);
    return result_.is_in_adapter != false;
  };
  if (const bool can_send = co_await wait_until(may_be_in_adapter); !can_send) co_return;

  // The SM's adapter accepts a GRH only for one of its own GIDs, which the path record gives.
  result_.grh = ProbeResult::Grh::no_path;
  SaRequestOptions options{.retry_count = kProbeRetryCount};
  const Mad path_query =
      make_sa_request(UMAD_METHOD_GET, PathRecord::kSgid | PathRecord::kDlid,
                      PathRecord{.sgid = tested_gid_, .dlid = context_.port.sm_lid});
  const auto path = co_await client_.send_request(path_query, VfId::none, options);
  if (!path || SaRecords(*path).size() == 0) co_return;

  result_.grh = ProbeResult::Grh::timed_out;
  options.sgid = tested_gid_;
  options.dgid = path->view<SaMad<PathRecord>>().record.dgid;
  const auto response =
      co_await client_.send_request(make_class_port_info_request(), VfId::none, options);
  if (response && result_.grh == ProbeResult::Grh::timed_out)
    result_.grh = ProbeResult::Grh::response_without_grh;
}

void AdapterProbe::on_internal_response(const Inbound& inbound) {
  if (result_.is_running && result_.grh == ProbeResult::Grh::timed_out &&
      inbound.route.peer.has_grh != 0 && inbound.route.local.gid == tested_gid_) {
    result_.grh = ProbeResult::Grh::response_with_grh;
  }
}

}  // namespace madtun
