#include "demux/sa/records/subscriptions.hpp"

#include <algorithm>

namespace madtun {
namespace {

bool matches_notice(const InformInfo& inform_info, const Notice& notice) {
  const bool matches_issuer =
      inform_info.gid
          ? inform_info.gid == notice.issuer_gid
          : inform_info.first_lid == kPermissiveLid ||
                (notice.issuer_lid >= inform_info.first_lid &&
                 notice.issuer_lid <= std::max(inform_info.first_lid, inform_info.last_lid));
  return matches_issuer && (inform_info.is_generic != 0) == notice.is_generic() &&
         (inform_info.type == InformInfo::kAny || inform_info.type == notice.get_type()) &&
         (inform_info.trap == InformInfo::kAny || inform_info.trap == notice.trap) &&
         (inform_info.get_producer() == InformInfo::kAnyProducer ||
          inform_info.get_producer() == notice.get_producer());
}

// Two subscriptions with equal keys are equivalent.
auto get_subscription_key(const InformInfo& info) {
  return std::tuple(info.gid, info.first_lid, info.last_lid, info.is_generic, +info.type,
                    +info.trap, info.get_producer());
}

PersistentState::Request to_stored_request(const Vf& vf, const InformInfo& inform_info) {
  return {vf.policy.name,
          make_sa_request(UMAD_METHOD_SET, 0, inform_info).view<Octets<kMadSize>>()};
}

}  // namespace

const InformInfo* Subscriptions::find_subscription(VfId vf, const InformInfo& inform_info) const {
  if (!by_vf_.contains(vf)) return nullptr;
  for (const InformInfo& existing : by_vf_.at(vf)) {
    if (get_subscription_key(existing) == get_subscription_key(inform_info)) return &existing;
  }
  return nullptr;
}

void Subscriptions::add_subscription(Vf& vf, const InformInfo& inform_info) {
  by_vf_[vf.id].push_back(inform_info);
  subscriber_.add_reference({inform_info.is_generic != 0, inform_info.trap});
  context_.delegate.store_record(to_stored_request(vf, inform_info));
  update_tracking(vf);
}

void Subscriptions::remove_subscription(Vf& vf, InformInfo inform_info) {
  std::erase_if(by_vf_[vf.id], [&](const InformInfo& existing) {
    return get_subscription_key(existing) == get_subscription_key(inform_info);
  });
  subscriber_.remove_reference({inform_info.is_generic != 0, inform_info.trap});
  context_.delegate.erase_record(to_stored_request(vf, inform_info));
  update_tracking(vf);
  if (count_subscriptions(vf.id) == 0) by_vf_.erase(vf.id);
}

void Subscriptions::update_tracking(Vf& vf) {
  const auto has_trap = [&](uint16_t trap) {
    return std::ranges::any_of(by_vf_[vf.id], [trap](const InformInfo& info) {
      return info.is_generic != 0 && (info.trap == trap || info.trap == InformInfo::kAny);
    });
  };
  filter_.set_tracked_kinds(vf, {has_trap(kPortOutOfServiceTrap), has_trap(kGroupDeletedTrap)});
}

void Subscriptions::save(PersistentState& state) const {
  for (const auto& [id, subscriptions] : by_vf_) {
    for (const InformInfo& inform_info : subscriptions)
      state.requests.push_back(to_stored_request(*context_.vfs.find(id), inform_info));
  }
}

void Subscriptions::restore(const PersistentState& state) {
  for (const auto& [name, bytes] : state.requests) {
    Vf* const vf = context_.vfs.find(name);
    const auto& [sa, inform_info] = *view_as<SaMad<InformInfo>>(bytes);
    if (vf == nullptr || sa.rmpp.header.attr_id != InformInfo::kAttribute) continue;
    if (find_subscription(vf->id, inform_info) == nullptr) add_subscription(*vf, inform_info);
  }
}

void Subscriptions::on_vf_removed(Vf& vf) {
  while (by_vf_.contains(vf.id)) remove_subscription(vf, by_vf_.at(vf.id).back());
}

Verdict Subscriptions::check_request(const Vf& vf, const Mad& request) const {
  const auto& [sa, inform_info] = request.view<SaMad<InformInfo>>();
  const bool is_subscribed = find_subscription(vf.id, inform_info) != nullptr;
  if (inform_info.subscribe > 1 || (inform_info.subscribe == 0 && !is_subscribed) ||
      (is_security_trap(inform_info.is_generic != 0, inform_info.trap) && sa.sm_key == 0)) {
    return refuse(Reason::bad_subscription, Status::sa_invalid);
  }
  if (!is_subscribed && count_subscriptions(vf.id) >= vf.policy.max_subscriptions)
    return refuse(Reason::over_quota, Status::sa_no_resources);
  return allow(Action::answer);
}

Verdict Subscriptions::handle_request(Outbound& out) {
  const InformInfo inform_info = out.mad.view<SaMad<InformInfo>>().record;
  const InformInfo* const existing = find_subscription(out.vf.id, inform_info);
  if (inform_info.subscribe == 0) {
    remove_subscription(out.vf, *existing);
  } else if (existing == nullptr || !subscriber_.has_claim()) {
    if (!out.vf.try_charge_change(context_.now))
      return refuse(Reason::too_many_changes, Status::sa_no_resources);
    subscriber_.claim_reports(true);
    if (!subscriber_.has_claim()) return refuse(Reason::method_in_use, Status::sa_no_resources);
    if (existing == nullptr) add_subscription(out.vf, inform_info);
  }
  subscriber_.update_subscriptions();
  Mad response = out.mad;
  response.convert_to_response(Status::ok);
  response.view<SaHeader>().attr_offset = (sizeof inform_info + 7) / 8;
  return transaction_manager_.deliver_response(out.requester, response, nullptr, Action::answer);
}

Verdict Subscriptions::on_report(Inbound& in) {
  if (in.route.peer.lid != context_.port.sm_lid) return drop(Reason::wrong_sender);
  Mad acknowledgement = in.mad;
  acknowledgement.convert_to_response(Status::ok);
  transaction_manager_.send_internal(in.route, acknowledgement);
  in.event.is_internal = true;

  const Notice& notice = in.mad.view<SaMad<Notice>>().record;
  const uint16_t trap = get_generic_trap(notice);
  if (trap == kPortInServiceTrap || trap == kPortOutOfServiceTrap)
    queries_.on_fabric_changed(notice.subject.guid);
  if (trap == UMAD_SM_UNPATH_TRAP || trap == UMAD_SM_REPATH_TRAP) queries_.on_fabric_changed({});
  subscriber_.on_report({notice.is_generic(), notice.trap});
  for (const auto& [id, subscriptions] : by_vf_) {
    const auto is_match = [&](const InformInfo& info) { return matches_notice(info, notice); };
    filter_.on_report(*context_.vfs.find(id), in, std::ranges::any_of(subscriptions, is_match));
  }
  return allow(Action::consume);
}

}  // namespace madtun
