#include "guest/rdmacm/ucma/sa_memberships.hpp"

#include <cerrno>

namespace madtun::rdmacm {

void SaMemberships::join(uint32_t group_handle, const JoinRequest& request) {
  memberships_.emplace(group_handle, Membership{request});
  start_queued_joins(request.record);
}

void SaMemberships::start_queued_joins(const McMemberRecord& record) {
  const auto is_same_group = [&](const Membership& other) {
    return other.request.record.mgid == record.mgid &&
           other.request.record.get_join_state() == record.get_join_state();
  };
  // Each request without an MGID creates a new group.
  for (const auto& [handle, other] : memberships_) {
    if (record.mgid && other.is_abandoned && is_same_group(other)) return;
  }
  for (const auto& [handle, other] : memberships_) {
    if (other.state == State::queued && is_same_group(other))
      send_join(handle, vf_.get_time() + kRequestTimeout);
  }
}

void SaMemberships::send_join(uint32_t handle, Time deadline) {
  Membership& membership = memberships_.at(handle);
  membership.state = State::joining;
  const JoinRequest& request = membership.request;
  requests_.send(make_sa_request(UMAD_METHOD_SET, request.comp_mask, request.record),
                 kRequestTimeout, deadline,
                 [this, handle](const auto& response) { on_join_response(handle, response); });
}

void SaMemberships::on_join_response(uint32_t handle, const SaRequests::Result& response) {
  Membership& membership = memberships_.at(handle);
  const auto record =
      response.transform([](const Mad& mad) { return mad.view<SaMad<McMemberRecord>>().record; });
  // The SA assigns an MGID if the request has none.
  Gid& mgid = membership.request.record.mgid;
  if (record && !mgid) mgid = record->mgid;
  // After a timeout, the Set may have taken effect.
  const bool may_be_member = mgid && (record || record.error() == ETIMEDOUT);
  membership.state = may_be_member ? State::joined : State::refused;
  if (membership.is_abandoned) return leave(handle);
  multicast_.on_join_result(handle, record);
}

void SaMemberships::leave(uint32_t group_handle) {
  Membership& membership = memberships_.at(group_handle);
  membership.is_abandoned = true;
  if (membership.state == State::joining) return;
  if (membership.state != State::joined) return erase(group_handle);
  membership.state = State::leaving;
  requests_.send(
      make_sa_request(UMAD_SA_METHOD_DELETE, McMemberRecord::kToJoin, membership.request.record),
      kRequestTimeout, vf_.get_time() + kRequestTimeout,
      [this, group_handle](const auto& /*response*/) { erase(group_handle); });
}

void SaMemberships::erase(uint32_t handle) {
  start_queued_joins(memberships_.extract(handle).mapped().request.record);
}

void SaMemberships::on_port_changed(bool is_new_tunnel) {
  // A repeated join has a long timeout, because the VF may not be active yet.
  constexpr Duration kRejoinTimeout = 5min;
  const Gid gid = get_infiniband_gid(vf_.get_port()).gid;
  std::vector<uint32_t> lost_handles;
  for (auto& [handle, membership] : memberships_) {
    if (membership.state != State::joined) continue;
    if (gid && gid != membership.request.record.portgid) {
      membership.state = State::refused;
      lost_handles.push_back(handle);
    } else if (is_new_tunnel) {
      send_join(handle, vf_.get_time() + kRejoinTimeout);
    }
  }
  for (const uint32_t handle : lost_handles)
    multicast_.on_join_result(handle, std::unexpected(ENETRESET));
}

}  // namespace madtun::rdmacm
