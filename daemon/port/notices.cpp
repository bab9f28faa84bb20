#include "daemon/port/notices.hpp"

#include <algorithm>

namespace madtun {
namespace {

// These reasons depend only on the guest's request and on its VF's settings and state. Any other
// reason is not a refusal, or could disclose the existence or the partitions of another VF. no_path
// and no_neighbor are identical for a hidden port and a nonexistent one.
bool is_disclosable(Reason reason) {
  using enum Reason;
  // clang-format off
  static constexpr Reason kDisclosableReasons[] = {
      malformed, class_not_allowed, vf_not_active, needs_alias, bad_pkey_index, pkey_missing,
      bad_gid_index, wrong_qp, bad_destination, not_the_sm, not_on_roce, foreign_gid, sa_write,
      sa_record_unfiltered, sa_hardened, over_quota, bad_subscription, diagnostics_off,
      fabric_write, queue_full, over_memory_budget, send_failed, sa_silent, no_path, cm_not_owned,
      unknown_message, too_many_connections, foreign_address, rdma_cm_off, method_in_use,
      too_many_listeners, too_many_changes, ipv4_request, no_neighbor, too_many_unresolved};
  // clang-format on
  return std::ranges::contains(kDisclosableReasons, reason);
}

}  // namespace

bool Notices::send_once(ServiceEnd& end, Reason reason, Tid tid) {
  if (!end.has_notices_enabled() || !is_disclosable(reason)) return false;
  if (last_process_number_ != get_process_number(tid)) sent_reasons_.reset();
  last_process_number_ = get_process_number(tid);
  if (sent_reasons_[static_cast<size_t>(reason)]) return false;
  sent_reasons_.set(static_cast<size_t>(reason));
  const ReasonInfo& text = get_reason_info(reason);
  end.send_notice({tid, "refused (" + std::string(text.name) + "): " + std::string(text.meaning)});
  return true;
}

}  // namespace madtun
