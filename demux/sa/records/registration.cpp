#include "demux/sa/records/registration.hpp"

namespace madtun {

constexpr uint32_t kInfiniteLease = UINT32_MAX;

// The request has every component that creates the group, since an SM restart deletes groups too.
SaRegistration make_registration(McMemberRecord record) {
  record.require_exact_mtu_and_rate();
  const uint64_t comp_mask = McMemberRecord::kToJoin | McMemberRecord::kToCreate;
  const Mad request = make_sa_request(UMAD_METHOD_SET, comp_mask, record);
  return {{McMemberRecord::kAttribute, record.mgid}, record.pkey, record.get_join_state(), request};
}

SaRegistration make_registration(const ServiceRecord& record, Time now) {
  const SaRegistration::Key key{ServiceRecord::kAttribute, {}, record.id, record.pkey.value()};
  const uint32_t lease = record.service_lease;
  const Time expiry = lease == kInfiniteLease ? kNever : now + std::chrono::seconds(lease);
  return {key, record.pkey, 0, make_sa_request(UMAD_METHOD_SET, ServiceRecord::kAll, record),
          expiry};
}

SaRegistration parse_registration(const Mad& request, Time now) {
  if (request.header().attr_id == McMemberRecord::kAttribute)
    return make_registration(request.view<SaMad<McMemberRecord>>().record);
  auto [sa, service] = request.view<SaMad<ServiceRecord>>();
  if ((sa.comp_mask & ServiceRecord::kLease) == 0) service.service_lease = kInfiniteLease;
  return make_registration(service, now);
}

Gid get_owner_gid(const Mad& request) {
  return request.header().attr_id == McMemberRecord::kAttribute
             ? request.view<SaMad<McMemberRecord>>().record.portgid
             : request.view<SaMad<ServiceRecord>>().record.gid;
}

Mad SaRegistration::make_restore_request(Time now) const {
  Mad request = restore_request;
  auto& lease = request.view<SaMad<ServiceRecord>>().record.service_lease;
  if (expiry != kNever) lease = static_cast<uint32_t>((expiry - now) / 1s + 1);
  return request;
}

// The SA returns JoinState only to a trusted requester, and rejects a leave with a bit that the
// member does not have. So each bit has a Delete of its own.
void SaRegistration::append_delete_requests(std::vector<Mad>& requests) const {
  Mad request = restore_request;
  request.header().method = UMAD_SA_METHOD_DELETE;
  request.view<SaHeader>().comp_mask =
      key.is_group() ? McMemberRecord::kToJoin : ServiceRecord::kIdentity;
  if (!key.is_group()) return requests.push_back(request);
  for (const uint8_t bit : {uint8_t{8}, uint8_t{4}, uint8_t{2}, uint8_t{1}}) {
    request.view<SaMad<McMemberRecord>>().record.set_join_state(bit);
    if (join_state == 0 || (join_state & bit) != 0) requests.push_back(request);
  }
}

void SaRegistration::set_join_state(uint8_t new_state) {
  join_state = new_state;
  restore_request.view<SaMad<McMemberRecord>>().record.set_join_state(new_state);
}

void SaRegistration::update_join_state() {
  uint8_t all_bits = 0;
  for (const auto& [process, bits] : references) all_bits |= bits;
  set_join_state(all_bits);
}

uint8_t SaRegistration::get_held_bits(std::optional<CmProcessId> excluded) const {
  constexpr uint8_t kAllJoinStates = 0xf;
  uint8_t held_bits = 0;
  for (const auto& [process, bits] : references) {
    if (process != excluded) held_bits |= bits != 0 ? bits : kAllJoinStates;
  }
  return held_bits;
}

}  // namespace madtun
