#include "guest/rdmacm/ucma/multicast.hpp"

#include <cerrno>
#include <utility>

#include "guest/rdmacm/ucma/attributes.hpp"
#include "guest/rdmacm/ucma/device.hpp"

namespace madtun::rdmacm {
namespace {

constexpr uint32_t kMulticastQpn = 0xffffff;

Path make_group_path(const GidEntry& local, const McMemberRecord& record) {
  return {.local = local,
          .remote = record.mgid,
          .flow_label = record.sl_flow_hop >> 8 & 0xfffff,
          .traffic_class = record.tclass,
          .hop_limit = static_cast<uint8_t>(record.sl_flow_hop),
          .service_level = static_cast<uint8_t>(record.sl_flow_hop >> 28),
          .rate = umad_sa_get_rate_mtu_or_life(record.rate),
          .remote_lid = record.mlid};
}

}  // namespace

std::expected<uint32_t, int> Multicast::join(CmId& id, const SocketAddress& group, uint64_t uid,
                                             bool is_send_only) {
  LinkDriver& driver = id.device->get_driver();
  const auto request = driver.make_join_request(id, group, is_send_only);
  if (!request) return std::unexpected(request.error());
  const Member member{id.handle, uid, find_or_join_group(driver, *request), *request};
  while (!members_.try_emplace(++last_member_handle_, member).second) {
  }
  const uint32_t handle = last_member_handle_;
  id.multicast_members.insert(handle);
  Group& entry = groups_.at(member.group_handle);
  entry.members.insert(handle);
  if (const auto record = entry.record) complete_join(handle, *record);
  return handle;
}

uint32_t Multicast::find_or_join_group(LinkDriver& driver, const JoinRequest& request) {
  const McMemberRecord& record = request.record;
  for (const auto& [handle, group] : groups_) {
    const bool is_same_mgid = record.mgid && group.mgid == record.mgid;
    if (is_same_mgid && group.driver == &driver && group.join_state == record.get_join_state())
      return handle;
  }
  const Group group{&driver, record.mgid, record.get_join_state()};
  while (!groups_.try_emplace(++last_group_handle_, group).second) {
  }
  driver.join_group(last_group_handle_, request);
  return last_group_handle_;
}

const Multicast::Member* Multicast::find_member(uint32_t handle) const {
  const auto it = members_.find(handle);
  return it != members_.end() ? &it->second : nullptr;
}

void Multicast::on_join_result(uint32_t group_handle, std::expected<McMemberRecord, int> record) {
  Group& group = groups_.at(group_handle);
  // The group was deleted and created again, and the members' QPs are attached to its old MLID.
  if (record && group.record && record->mlid != group.record->mlid)
    record = std::unexpected(ENETRESET);
  if (record) {
    group.mgid = record->mgid;
    group.record = *record;
  }
  // The set is copied, because a failure erases its member.
  for (const uint32_t handle : auto(group.members)) {
    if (!record) {
      fail_member(handle, record.error());
    } else if (members_.at(handle).state == Member::State::joining) {
      complete_join(handle, *record);
    }
  }
}

void Multicast::complete_join(uint32_t handle, const McMemberRecord& record) {
  Member& member = members_.at(handle);
  const auto& [requested, comp_mask, interface] = member.request;
  // The SA has checked only the request of the group's first member.
  if (requested.qkey != record.qkey || requested.pkey.partition() != record.pkey.partition())
    return fail_member(handle, EINVAL);
  const CmId& id = ids_.at(member.id_handle);
  rdma_ucm_event_resp event = make_event(id, EventType::multicast_join);
  event.param.ud.qp_num = kMulticastQpn;
  event.param.ud.qkey = record.qkey;
  int error = init_ah_attr(id.device->get_port(), make_group_path(id.path.local, record),
                           event.param.ud.ah_attr);
  if (error == 0 && interface != 0)
    error = host_.get_network_stack().add_membership({interface, requested.mgid});
  if (error != 0) return fail_member(handle, error);
  member.state = Member::State::joined;
  post_event(handle, event);
}

void Multicast::fail_member(uint32_t handle, int error) {
  end_membership(handle);
  const CmId& id = ids_.at(members_.at(handle).id_handle);
  post_event(handle, make_event(id, EventType::multicast_error, -error));
}

void Multicast::post_event(uint32_t handle, rdma_ucm_event_resp event) {
  Member& member = members_.at(handle);
  event.uid = member.uid;
  event.id = handle;
  ++member.posted_event_count;
  ids_.post_multicast_event(ids_.at(member.id_handle), event);
}

void Multicast::end_membership(uint32_t handle) {
  Member& member = members_.at(handle);
  const Member::State state = std::exchange(member.state, Member::State::failed);
  if (state == Member::State::failed) return;
  const JoinRequest& request = member.request;
  if (state == Member::State::joined && request.interface != 0)
    host_.get_network_stack().drop_membership({request.interface, request.record.mgid});
  std::set<uint32_t>& remaining_members = groups_.at(member.group_handle).members;
  remaining_members.erase(handle);
  if (!remaining_members.empty()) return;
  groups_.extract(member.group_handle).mapped().driver->leave_group(member.group_handle);
}

uint32_t Multicast::leave(uint32_t handle) {
  end_membership(handle);
  const Member member = members_.extract(handle).mapped();
  CmId& id = ids_.at(member.id_handle);
  id.multicast_members.erase(handle);
  return member.posted_event_count - ids_.erase_multicast_events(id, handle);
}

void Multicast::end_memberships(const CmId& id) {
  for (const uint32_t handle : id.multicast_members) end_membership(handle);
}

void Multicast::erase_members(CmId& id) {
  while (!id.multicast_members.empty()) leave(*id.multicast_members.begin());
}

}  // namespace madtun::rdmacm
