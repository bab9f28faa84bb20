#include "demux/sa/records/registration_account.hpp"

#include <algorithm>
#include <ranges>

namespace madtun {
namespace {

// Includes the map node and the stored copy. It is charged for each reference.
constexpr size_t kBytesPerRecord = sizeof(SaRegistration) + 128 + 700;

// Depends on the VF's policy only, not on whether the port currently has the P_Key.
bool is_permitted(const Vf& vf, const SaRegistration& registration) {
  const Pkey pkey = registration.pkey;
  const Partition partition =
      pkey || !registration.key.is_group() ? pkey.partition() : kDefaultPartition;
  return vf.policy.sa_is_open ||
         std::ranges::contains(vf.policy.pkeys, partition, &Pkey::partition);
}

// Each reference is stored as a Set whose TID is the ID of its process. A record with a finite
// lease is not stored, since its remaining time cannot be.
std::vector<PersistentState::Request> to_stored_requests(const Vf& vf,
                                                         const SaRegistration& registration) {
  std::vector<PersistentState::Request> requests;
  if (registration.expiry != kNever) return requests;
  for (const auto& [process, join_state] : registration.references) {
    Mad request = registration.restore_request;
    request.header().tid = Tid(process.value());
    if (registration.key.is_group())
      request.view<SaMad<McMemberRecord>>().record.set_join_state(join_state);
    requests.push_back({vf.policy.name, request.view<Octets<kMadSize>>()});
  }
  return requests;
}

}  // namespace

Pkey get_default_service_pkey(const VfPolicy& policy) {
  for (const Pkey pkey : policy.pkeys) {
    if (pkey.partition() != kDefaultPartition) return pkey;
  }
  return policy.pkeys.empty() ? Pkey() : policy.pkeys.front();
}

RegistrationAccount::Keys RegistrationAccount::get_possible_keys() const {
  Keys keys;
  for (const auto& [key, registration] : records_) keys.insert(key);
  for (const auto& [state, key] : writes_) keys.insert(key);
  return keys;
}

void RegistrationAccount::insert(const SaRegistration& registration) {
  const auto existing = records_.find(registration.key);
  if (existing != records_.end()) on_record_removed(existing->second);
  for (const auto& request : to_stored_requests(vf_, registration))
    context_.delegate.store_record(request);
  records_.insert_or_assign(registration.key, registration);
  reference_count_ += registration.references.size();
  lease_.resize(reference_count_ * kBytesPerRecord);
}

void RegistrationAccount::on_record_removed(const SaRegistration& registration) {
  for (const auto& request : to_stored_requests(vf_, registration))
    context_.delegate.erase_record(request);
  reference_count_ -= registration.references.size();
}

void RegistrationAccount::erase_if(const std::function<bool(const SaRegistration&)>& predicate) {
  std::erase_if(records_, [&](const auto& entry) {
    if (!predicate(entry.second)) return false;
    on_record_removed(entry.second);
    return true;
  });
  lease_.resize(reference_count_ * kBytesPerRecord);
}

void RegistrationAccount::save(PersistentState& state) const {
  for (const auto& [key, registration] : records_)
    state.requests.append_range(to_stored_requests(vf_, registration));
}

void RegistrationAccount::restore(const Mad& request) {
  gid_ = get_owner_gid(request);
  const SaRegistration registration = parse_registration(request, context_.now);
  if (!registration.key.is_group()) return insert(registration);
  add_reference(registration, CmProcessId(request.header().tid.value()), registration.join_state);
}

Reason RegistrationAccount::check_quota(const SaRegistration::Key& key, CmProcessId process) const {
  const Reason memory_reason =
      vf_.memory->can_allocate(kBytesPerRecord) ? Reason::none : Reason::over_memory_budget;
  if (const auto existing = records_.find(key); existing != records_.end())
    return existing->second.references.contains(process) ? Reason::none : memory_reason;
  size_t used_count = 0;
  for (const auto& [other_key, record] : records_)
    used_count += other_key.attribute == key.attribute && record.expiry > context_.now;
  for (const auto& [state, other_key] : writes_) {
    const bool is_retry = other_key == key && !key.is_new_group();
    used_count +=
        other_key.attribute == key.attribute && !records_.contains(other_key) && !is_retry;
  }
  const size_t quota = key.is_group() ? vf_.policy.max_groups : vf_.policy.max_services;
  return used_count >= quota ? Reason::over_quota : memory_reason;
}

// A Delete is applied before it is sent, so that the record is not restored even if it fails.
bool RegistrationAccount::prepare_write(uint8_t method, const SaRegistration& registration,
                                        CmProcessId process) {
  is_snapshot_stale_ = true;
  erase_if([&](const SaRegistration& record) { return record.expiry <= context_.now; });
  return method == UMAD_SA_METHOD_DELETE &&
         remove_reference(registration.key, process, registration.join_state);
}

void RegistrationAccount::add_reference(SaRegistration membership, CmProcessId process,
                                        uint8_t join_state) {
  membership.references.clear();
  if (const auto existing = records_.find(membership.key); existing != records_.end())
    membership.references = existing->second.references;
  membership.references[process] |= join_state;
  membership.update_join_state();
  insert(membership);
}

bool RegistrationAccount::remove_reference(const SaRegistration::Key& key, CmProcessId process,
                                           uint8_t join_state) {
  if (!records_.contains(key) || !records_.at(key).references.contains(process)) return false;
  SaRegistration remaining = records_.at(key);
  uint8_t& bits = remaining.references.at(process);
  // An adopted membership may have more JoinState bits than this request clears.
  if (key.is_group() && bits == 0) mark_unconfirmed(key);
  bits = static_cast<uint8_t>(bits & ~join_state);
  if (bits == 0) remaining.references.erase(process);
  if (remaining.references.empty()) {
    erase_if([&](const SaRegistration& record) { return record.key == remaining.key; });
  } else {
    remaining.update_join_state();
    insert(remaining);
  }
  return true;
}

void RegistrationAccount::remove_process(CmProcessId process) {
  std::vector<SaRegistration::Key> keys;
  for (const auto& [key, record] : records_) {
    if (record.references.contains(process)) keys.push_back(key);
  }
  for (const SaRegistration::Key& key : keys) {
    const uint8_t join_state = records_.at(key).references.at(process);
    const uint8_t retained_bits = records_.at(key).get_held_bits(process);
    remove_reference(key, process, join_state);
    if ((join_state & ~retained_bits) == 0) continue;
    released_bits_[key] |= join_state;
    mark_unconfirmed(key);
    is_snapshot_stale_ = true;
    schedule_reconcile(0s);
  }
}

void RegistrationAccount::on_write_failed(const SaRegistration& registration, CmProcessId process) {
  if (process && !registration.key.is_new_group())
    released_bits_[registration.key] |= registration.join_state;
  mark_unconfirmed(registration.key);
}

void RegistrationAccount::mark_unconfirmed(const SaRegistration::Key& key) {
  const std::pair write(WriteState::unconfirmed, key);
  if (key.is_new_group() || !writes_.contains(write)) writes_.insert(write);
  schedule_reconcile(1s);
}

void RegistrationAccount::on_write_completed(const Mad& request, CmProcessId process,
                                             bool has_removed, const Mad* response) {
  is_snapshot_stale_ = true;
  SaRegistration registration = parse_registration(request, context_.now);
  const SaRegistration::Key& key = registration.key;
  uint8_t join_state = registration.join_state;
  writes_.extract({WriteState::in_flight, key});

  const bool is_set = request.header().method == UMAD_METHOD_SET;
  const bool has_succeeded =
      response != nullptr && response->header().get_status_code() == Status::ok;
  if (get_owner_gid(request).guid != gid_.guid) return;  // The VF has a new GUID.
  if (is_set ? response == nullptr : has_removed && !has_succeeded)
    return on_write_failed(registration, process);
  if (!has_succeeded) return;
  if (!is_set) {  // The SA may have processed a concurrent Set before or after this Delete.
    const bool has_lost_bits =
        records_.contains(key) && (records_.at(key).join_state & join_state) != 0;
    if (remove_reference(key, process, join_state) || has_lost_bits ||
        (process && writes_.contains({WriteState::in_flight, key}))) {
      mark_unconfirmed(key);
    }
    return;
  }
  if (key.is_group()) {
    registration = make_registration(response->view<SaMad<McMemberRecord>>().record);
    // The response has all of the member's bits, and the VF adopts those that are unaccounted for.
    const uint8_t held_bits = records_.contains(key) ? records_.at(key).join_state : 0;
    if (!process) join_state |= static_cast<uint8_t>(registration.join_state & ~held_bits);
  }
  const bool is_allowed = is_permitted(vf_, registration);
  if (!is_allowed || vf_.policy.suspended) schedule_reconcile(0s);
  if (!is_allowed) return mark_unconfirmed(key);
  return key.is_group() ? add_reference(registration, process, join_state) : insert(registration);
}

// They were registered while `sa` was open, or restored from the stored state.
void RegistrationAccount::move_public_services() {
  const Pkey pkey = get_default_service_pkey(vf_.policy);
  if (vf_.policy.sa_is_open || !pkey) return;
  std::vector<SaRegistration> public_services;
  erase_if([&](const SaRegistration& record) {
    const bool is_public = !record.key.is_group() && !record.pkey;
    if (is_public) public_services.push_back(record);
    return is_public;
  });
  for (SaRegistration& record : public_services) {
    writes_.emplace(WriteState::unconfirmed, record.key);  // The SA may still have it.
    record.pkey = record.restore_request.view<SaMad<ServiceRecord>>().record.pkey = pkey;
    record.key.service_pkey = pkey.value();
    if (!records_.contains(record.key)) insert(record);
  }
}

void RegistrationAccount::on_vf_changed() {
  move_public_services();
  is_snapshot_stale_ = true;
  backoff_.reset();
  if (!vf_.get_gid()) {
    for (auto& [key, registration] : records_) registration.state = SaRegistration::State::missing;
    return;
  }
  if (gid_.guid != vf_.get_gid().guid) {
    erase_if([](auto&) { return true; });
    released_bits_.clear();
  }
  if (std::exchange(gid_, vf_.get_gid()) != vf_.get_gid()) {  // The subnet prefix has changed.
    for (auto [key, registration] : Records(records_)) {
      if (key.is_group()) {
        registration.restore_request.view<SaMad<McMemberRecord>>().record.portgid = gid_;
      } else {
        // The SA keys a service record by the full GID, and may still have it under the old one.
        registration.append_delete_requests(old_prefix_deletes_);
        registration.restore_request.view<SaMad<ServiceRecord>>().record.gid = gid_;
      }
      insert(registration);
    }
  }
  schedule_reconcile(0s);
}

void RegistrationAccount::begin_snapshot() {
  timer_.cancel();
  is_snapshot_stale_ = false;
}

// A snapshot can show that a membership has ended, but not that it has lost a bit, since the SA may
// hide JoinState. The Delete for a membership that continues is therefore sent only once.
void RegistrationAccount::append_release_requests(const Records& actual, bool is_final,
                                                  std::vector<Mad>& requests) {
  std::erase_if(released_bits_, [&](const auto& entry) {
    const auto& [key, bits] = entry;
    if (!actual.contains(key)) return is_final;
    if (writes_.contains({WriteState::in_flight, key})) return false;
    SaRegistration membership = actual.at(key);
    const bool continues = records_.contains(key);
    if (continues)
      membership.set_join_state(static_cast<uint8_t>(bits & ~records_.at(key).get_held_bits()));
    if (!continues || membership.join_state != 0) membership.append_delete_requests(requests);
    return continues;
  });
}

std::vector<Mad> RegistrationAccount::reconcile(const std::optional<Snapshot>& snapshot) {
  using enum SaRegistration::State;
  const bool is_current = snapshot && !is_snapshot_stale_;
  const bool is_final = is_current && !is_writing();  // No write can still change the SA.
  const Records no_records;
  const Records& actual = snapshot ? snapshot->records : no_records;
  std::vector<Mad> requests;
  if (snapshot) requests = std::exchange(old_prefix_deletes_, {});

  Keys forbidden;
  for (const auto& [key, registration] : actual) {
    const bool is_allowed = is_permitted(vf_, registration);
    if (!is_allowed) forbidden.insert(key);
    if (is_allowed && is_final && !records_.contains(key) && !released_bits_.contains(key))
      insert(registration);
    if (!is_allowed || vf_.policy.suspended) registration.append_delete_requests(requests);
  }
  append_release_requests(actual, is_final, requests);
  erase_if([&](const SaRegistration& record) {
    // A membership with an unknown JoinState cannot be restored.
    const bool is_lost =
        record.key.is_group() && record.join_state == 0 && !actual.contains(record.key);
    if (!is_permitted(vf_, record)) forbidden.insert(record.key);
    return (is_current && is_lost) || record.expiry <= context_.now ||
           forbidden.contains(record.key);
  });
  for (auto& [key, record] : records_) {
    if (!is_current) break;
    record.state = actual.contains(key) ? registered : missing;
    if (record.state == missing && !vf_.policy.suspended)
      requests.push_back(record.make_restore_request(context_.now));
  }
  std::erase_if(writes_, [&](const auto& write) {
    return is_final && (snapshot->is_complete || !write.second.is_new_group());
  });
  // These are unconfirmed until a snapshot lacks them.
  forbidden.insert_range(released_bits_ | std::views::keys);
  for (const SaRegistration::Key& key : forbidden) {
    const std::pair write(WriteState::unconfirmed, key);
    if (!writes_.contains(write)) writes_.insert(write);
  }

  // Repeat until a snapshot needs no request: immediately the first time, then with back-off.
  if (is_final && requests.empty() && forbidden.empty()) {
    backoff_.reset();
  } else {
    const bool is_first_retry = backoff_.get_last_delay() == 0s;
    const Duration delay = backoff_.next_delay(context_.delegate.generate_random());
    schedule_reconcile(is_first_retry ? 0s : delay);
  }
  return requests;
}

}  // namespace madtun
