#include "demux/sa/records/registrations.hpp"

#include <algorithm>
#include <ranges>

#include "demux/sa/client/query.hpp"

namespace madtun {

static Mad make_get_by_key(const Gid& owner, const SaRegistration::Key& key) {
  const McMemberRecord member{.mgid = key.mgid, .portgid = owner};
  const ServiceRecord service{.id = key.service_id, .gid = owner, .pkey = Pkey(key.service_pkey)};
  if (!key.is_group()) return make_sa_request(UMAD_METHOD_GET, ServiceRecord::kIdentity, service);
  return make_sa_request(UMAD_METHOD_GET, McMemberRecord::kMgid | McMemberRecord::kPortGid, member);
}

RegistrationAccount& SaRegistrations::get_account(const Vf& vf) {
  const auto on_due = [this, id = vf.id] {
    due_vfs_.insert(id);
    has_due_vf_.notify_all();
  };
  return accounts_.try_emplace(vf.id, context_, vf, on_due).first->second;
}

RegistrationAccount* SaRegistrations::find_account(VfId vf_id, uint64_t instance) {
  const auto it = accounts_.find(vf_id);
  if (it == accounts_.end() || context_.vfs.find(vf_id)->policy.instance != instance)
    return nullptr;
  return &it->second;
}

void SaRegistrations::on_write_finished(Guid guid) {
  writing_guids_.extract(guid);
  has_finished_write_.notify_all();
}

void SaRegistrations::save(PersistentState& state) const {
  for (const auto& [id, account] : accounts_) account.save(state);
}

void SaRegistrations::restore(const PersistentState& state) {
  for (const auto& [name, bytes] : state.requests) {
    const Mad request(bytes);
    if (!is_registration(request.header())) continue;
    if (const Vf* const vf = context_.vfs.find(name)) {
      get_account(*vf).restore(request);
      if (const CmProcessId process{request.header().tid.value()}) {
        restored_processes_.emplace(vf->id, process);
        reattach_timer_.set_if_earlier(context_.now + ServiceRegistry::kReattachTimeout);
      }
    } else {
      orphaned_keys_[get_owner_gid(request).guid].insert(parse_registration(request, {}).key);
    }
  }
}

void SaRegistrations::on_reattach_timeout() {
  for (const auto& [vf, process] : std::exchange(restored_processes_, {}))
    release_orphans(vf, process);
}

void SaRegistrations::release_orphans(VfId vf, CmProcessId process) {
  if (process && accounts_.contains(vf) &&
      services_.find_attachment(*context_.vfs.find(vf), process) == AttachmentId::none) {
    accounts_.at(vf).remove_process(process);
  }
}

void SaRegistrations::on_vf_changed(const VfPolicy& before, Vf& vf) {
  if (before.instance != vf.policy.instance) on_vf_removed(vf);
  if (vf.shares_guid() || context_.port.is_roce()) return on_vf_removed(vf);
  get_account(vf).on_vf_changed();
}

void SaRegistrations::on_vf_removed(Vf& vf) {
  const auto node = accounts_.extract(vf.id);
  if (!node) return;
  if (Keys keys = node.mapped().get_possible_keys(); !keys.empty())
    orphaned_keys_[node.mapped().get_gid().guid].merge(keys);
  node.mapped().erase_if([](auto&) { return true; });
  due_vfs_.erase(vf.id);
}

CmProcessId SaRegistrations::find_holder(const Outbound& out) const {
  const bool is_group = out.mad.header().attr_id == McMemberRecord::kAttribute;
  return is_group ? services_.find_process(out.requester.attachment) : CmProcessId();
}

Reason SaRegistrations::check_quota(const Outbound& out) const {
  if (!accounts_.contains(out.vf.id)) return Reason::none;
  return accounts_.at(out.vf.id).check_quota(parse_registration(out.mad, context_.now).key,
                                             find_holder(out));
}

// Like the SA's response, it has the JoinState that remains.
Verdict SaRegistrations::respond_to_leave(const Outbound& out, const SaRegistration& membership) {
  Mad response = out.mad;
  response.convert_to_response(Status::ok);
  auto& [sa, record] = response.view<SaMad<McMemberRecord>>();
  sa.attr_offset = (sizeof record + 7) / 8;
  record = membership.restore_request.view<SaMad<McMemberRecord>>().record;
  return transaction_manager_.deliver_response(out.requester, response, nullptr, Action::answer);
}

Verdict SaRegistrations::forward_write(Outbound& out, CmProcessId holder) {
  RegistrationAccount& account = get_account(out.vf);
  SaRegistration registration = parse_registration(out.mad, context_.now);
  const uint8_t method = out.mad.header().method;
  const bool has_removed = account.prepare_write(method, registration, holder);
  const auto remaining = account.get_records().find(registration.key);
  if (method == UMAD_SA_METHOD_DELETE && remaining != account.get_records().end() &&
      registration.join_state != 0) {
    const auto unused_bits =
        static_cast<uint8_t>(registration.join_state & ~remaining->second.get_held_bits());
    if (unused_bits == 0) return respond_to_leave(out, remaining->second);
    registration.set_join_state(unused_bits);
    out.mad.view<SaMad<McMemberRecord>>().record.set_join_state(unused_bits);
  }
  // If the SA ignores GetTable, only this response has the MGID that it assigns.
  if (registration.key.is_new_group() && context_.sa_trust.is_restricted())
    out.timeout = std::max(out.timeout, SaClient::kMaxTimeout);
  const auto on_reply = [this, id = out.vf.id, instance = out.vf.policy.instance, request = out.mad,
                         holder, has_removed](const Mad* reply) {
    on_write_finished(get_owner_gid(request).guid);
    if (RegistrationAccount* const current = find_account(id, instance))
      current->on_write_completed(request, holder, has_removed, reply);
    release_orphans(id, holder);
  };
  const Verdict verdict = transaction_manager_.forward_request(out, on_reply);
  if (verdict.action == Action::forward) {
    writing_guids_.insert(get_owner_gid(out.mad).guid);
    account.on_write_sent(registration.key);
  } else if (has_removed) {
    account.on_write_failed(registration, holder);
  }
  return verdict;
}

// One VF at a time, in round-robin order. A VF can be removed during any co_await, so no reference
// to its account is used after one.
Task<> SaRegistrations::reconcile_accounts() {
  for (VfId id{};;) {
    while (due_vfs_.empty()) co_await has_due_vf_.wait();
    const auto next = due_vfs_.upper_bound(id);
    id = due_vfs_.extract(next != due_vfs_.end() ? next : due_vfs_.begin()).value();
    if (!context_.vfs.find(id)->get_gid()) continue;
    RegistrationAccount& account = accounts_.at(id);
    account.begin_snapshot();
    // The VF is charged if one of its own writes made the snapshot necessary.
    const VfId charged_vf = account.has_open_writes() ? id : VfId::none;
    const Gid gid = account.get_gid();
    const uint64_t instance = context_.vfs.find(id)->policy.instance;
    const auto is_current = [&] {
      return find_account(id, instance) != nullptr && context_.vfs.find(id)->get_gid() == gid;
    };
    const auto snapshot = co_await read_snapshot(gid, charged_vf, account.get_possible_keys());
    if (!is_current()) continue;  // The account is due again once the VF has a GID.
    std::vector<Mad> requests = accounts_.at(id).reconcile(snapshot);
    for (bool is_ok = true; is_ok && !requests.empty() && is_current(); requests.pop_back()) {
      writing_guids_.insert(gid.guid);
      is_ok = co_await send_write(requests.back());
      on_write_finished(gid.guid);
    }
  }
}

// A snapshot takes a GetTable of memberships and one of service records. A hardened SA serves
// GetTable only with its key. Without the key both are sent as Gets, which suffices if at most one
// record matches. If more match, each of `possible_keys` is queried with a Get of its own.
auto SaRegistrations::read_snapshot(Gid gid, VfId charged_vf, Keys possible_keys)
    -> Task<std::optional<Snapshot>> {
  const uint8_t method =
      context_.sa_trust.is_restricted() ? +UMAD_METHOD_GET : +UMAD_SA_METHOD_GET_TABLE;
  std::vector<Mad> requests;  // A stack.
  requests.push_back(make_sa_request(method, ServiceRecord::kGid, ServiceRecord{.gid = gid}));
  requests.push_back(
      make_sa_request(method, McMemberRecord::kPortGid, McMemberRecord{.portgid = gid}));
  Snapshot snapshot;
  const auto add = [&](const SaRegistration& record) {
    snapshot.records.emplace(record.key, record);
  };
  while (!requests.empty()) {
    const uint16_t attribute = requests.back().header().attr_id;
    const std::optional<Mad> response = co_await client_.send_request(requests.back(), charged_vf);
    requests.pop_back();
    if (response && response->header().get_status_code() == Status::sa_too_many_records) {
      snapshot.is_complete = false;
      std::erase_if(possible_keys, [&](const SaRegistration::Key& key) {
        if (key.attribute == attribute) requests.push_back(make_get_by_key(gid, key));
        return key.attribute == attribute;
      });
    } else if (!response || !is_conclusive(&*response)) {
      co_return std::nullopt;
    } else if (attribute == ServiceRecord::kAttribute) {
      SaRecords(*response).for_each<ServiceRecord>(
          [&](const ServiceRecord& record) { add(make_registration(record, context_.now)); });
    } else {
      SaRecords(*response).for_each<McMemberRecord>([&](McMemberRecord record) {
        record.portgid = gid;  // The SA zeroes PortGID for an untrusted requester.
        add(make_registration(record));
      });
    }
  }
  co_return snapshot;
}

Task<bool> SaRegistrations::send_write(Mad request) {
  const std::optional<Mad> response = co_await client_.send_request(request);
  co_return response && response->header().get_status_code() != Status::busy;
}

Task<bool> SaRegistrations::send_writes(std::vector<Mad> requests) {
  for (const Mad& request : requests | std::views::reverse) {
    const bool is_ok = co_await send_write(request);
    if (!is_ok) co_return false;
  }
  co_return true;
}

bool SaRegistrations::has_orphaned_services(Guid guid) const {
  const auto it = orphaned_keys_.find(guid);
  return it != orphaned_keys_.end() &&
         !std::ranges::all_of(it->second, &SaRegistration::Key::is_group);
}

Task<bool> SaRegistrations::delete_orphaned_services(Gid gid) {
  std::vector<Mad> requests;
  for (const SaRegistration::Key& key : orphaned_keys_[gid.guid]) {
    if (key.is_group()) continue;
    // If the P_Key is a component, OpenSM rejects the request because no port has the GID. It uses
    // the field to find the record either way.
    const ServiceRecord service{.id = key.service_id, .gid = gid, .pkey = Pkey(key.service_pkey)};
    requests.push_back(
        make_sa_request(UMAD_SA_METHOD_DELETE, ServiceRecord::kId | ServiceRecord::kGid, service));
  }
  co_return co_await send_writes(std::move(requests));
}

Task<bool> SaRegistrations::delete_all_records(Gid gid) {
  const bool is_idle = co_await has_finished_write_.wait_until(
      [this, gid] { return !writing_guids_.contains(gid.guid); },
      context_.now + SaClient::kFirstTimeout);
  if (!is_idle) co_return false;
  Keys possible_keys = orphaned_keys_[gid.guid];
  for (const auto& [id, account] : accounts_) {  // Finds a VF whose GUID has just been changed.
    if (account.get_gid().guid == gid.guid) possible_keys.merge(account.get_possible_keys());
  }
  const auto snapshot = co_await read_snapshot(gid, VfId::none, std::move(possible_keys));
  if (!snapshot) co_return false;
  std::vector<Mad> requests;
  for (const auto& [key, record] : snapshot->records) record.append_delete_requests(requests);
  co_return co_await send_writes(std::move(requests));
}

}  // namespace madtun
