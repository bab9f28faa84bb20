#include "tests/unit/demux/router_test_harness.hpp"

#include <algorithm>

namespace madtun {

Port make_test_port() {
  return {{.state = LinkState::active,
           .lid = kLocalLid,
           .sm_lid = kSmLid,
           .subnet_prefix = kDefaultSubnetPrefix,
           .guid = kPortGuid},
          {kDefault, kBlue, kRed}};
}

VfPolicy make_vf_policy(const std::string& name, Guid guid, std::vector<Pkey> pkeys) {
  VfPolicy result{.name = name,
                  .guid_mode = guid ? GuidMode::configured : GuidMode::generated,
                  .guid = guid,
                  .pkeys = std::move(pkeys),
                  .rate = VfPolicy::kUnlimited};
  result.classes.set(kVendorClass);
  return result;
}

Mad make_vendor_mad(uint8_t method, uint64_t tid) {
  Mad mad = Mad::make_request(kVendorClass, 1, method, 0);
  mad.header().tid = Tid(tid);
  mad.view<VendorMad>().reserved_and_oui = UMAD_OPENIB_OUI;
  return mad;
}

GuestAddress make_lid_address(Lid lid, uint16_t pkey_index) {
  return {{.lid = lid, .qp = kGsiQp}, VirtualPkeyIndex(pkey_index)};
}

GuestAddress make_gid_address(Lid lid, const Gid& gid, uint16_t pkey_index) {
  return {{.lid = lid, .qp = kGsiQp, .has_grh = 1, .gid = gid}, VirtualPkeyIndex(pkey_index)};
}

namespace {

// Whether `mad` is the alias check: a query for a path to the SM, without NumbPath.
bool is_alias_check(const Mad& mad) {
  const auto& query = mad.view<SaMad<PathRecord>>();
  return mad.header().attr_id == PathRecord::kAttribute && query.record.dlid == kSmLid &&
         !query.has_components(PathRecord::kPathCount);
}

// Whether `mad` queries a path from the port's own GID, to find the owner of a GUID.
bool is_owner_query(const Mad& mad) {
  const auto& [sa, path] = mad.view<SaMad<PathRecord>>();
  return mad.header().attr_id == PathRecord::kAttribute && path.sgid.guid == kPortGuid &&
         sa.comp_mask == (PathRecord::kSgid | PathRecord::kDgid);
}

std::set<StoredRecord> collect_records(const PersistentState& state) {
  std::set<StoredRecord> records(state.aliases.begin(), state.aliases.end());
  records.insert(state.requests.begin(), state.requests.end());
  records.insert(state.connections.begin(), state.connections.end());
  return records;
}

}  // namespace

RouterTestHarness::RouterTestHarness(const std::vector<VfPolicy>& vfs, const Port& port) {
  sa_guids[0] = kPortGuid;
  router_.emplace(static_cast<RouterDelegate&>(*this), port, PersistentState(), now);
  configure(vfs);
}

void RouterTestHarness::restart(const std::vector<VfPolicy>& vfs) {
  PersistentState state;
  for (const StoredRecord& record : stored_records_) {
    if (const auto* alias = std::get_if<0>(&record)) state.aliases.push_back(*alias);
    if (const auto* request = std::get_if<1>(&record)) state.requests.push_back(*request);
    if (const auto* connection = std::get_if<2>(&record)) state.connections.push_back(*connection);
  }
  if (!is_disk_writable) state.aliases.assign(aliases_on_disk_.begin(), aliases_on_disk_.end());
  restart(vfs, state);
}

bool RouterTestHarness::is_stored_state_current() const {
  return stored_records_ == collect_records(router_->save());
}

uint64_t RouterTestHarness::store_record(const StoredRecord& record) {
  erase_record(record);
  stored_records_.insert(record);
  if (const auto* connection = std::get_if<PersistentState::Connection>(&record)) {
    stored_connections_[connection->get_wire_id()] = record;
  }
  return ++last_serial_;
}

void RouterTestHarness::erase_record(const StoredRecord& record) {
  const auto* const connection = std::get_if<PersistentState::Connection>(&record);
  if (connection == nullptr) return void(stored_records_.erase(record));
  if (const auto previous = stored_connections_.extract(connection->get_wire_id()))
    stored_records_.erase(previous.mapped());
}

void RouterTestHarness::restart(const std::vector<VfPolicy>& vfs, const PersistentState& state) {
  const Port port = router_->get_port();
  outstanding_requests_.clear();
  registered_methods.clear();
  sa_queue_.clear();
  router_.emplace(static_cast<RouterDelegate&>(*this), port, state, now);
  router_->configure(port_policy, vfs, now);
  stored_records_.clear();
  stored_connections_.clear();
  for (const StoredRecord& record : collect_records(router_->save())) store_record(record);
  process_pending_events();
}

void RouterTestHarness::configure(const std::vector<VfPolicy>& vfs) {
  router_->configure(port_policy, vfs, now);
  process_pending_events();
}

void RouterTestHarness::set_port(const Port& port) {
  router_->set_port(port, now);
  process_pending_events();
}

void RouterTestHarness::advance_clock(Duration duration) {
  for (const Time end = now + duration; now < end;) {
    Time next = std::min(end, router_->get_next_deadline());
    for (const auto& [tid, request] : outstanding_requests_) next = std::min(next, request.first);
    now = std::max(now, next);
    for (const auto& [tid, request] : std::map(outstanding_requests_)) {
      if (request.first > now) continue;
      outstanding_requests_.erase(tid);
      WirePacket timeout{.timed_out = true, .mad = request.second};
      router_->route_from_wire(timeout, now);
    }
    router_->advance(now);
    process_pending_events();
  }
}

RouterTestHarness::Guest RouterTestHarness::attach(const std::string& name) {
  return {get_vf(name).id, AttachmentId{++last_attachment_}};
}

Reason RouterTestHarness::listen(Guest guest, const Mad& example) {
  const Registration registration{AgentKey::from_mad(example),
                                  Methods::from_method(example.header().method)};
  return router_->add_listener(guest.vf, {guest.attachment, registration}, now);
}

Reason RouterTestHarness::send(Guest guest, const GuestAddress& to, const Mad& mad,
                               Milliseconds timeout) {
  const size_t previous_count = outcomes.size();
  GuestPacket packet{to, timeout, mad};
  router_->route_from_guest(guest.vf, guest.attachment, packet, now);
  process_pending_events();
  return get_last_reason_since(previous_count);
}

Reason RouterTestHarness::inject_from_wire(const WireAddress& from, const Mad& mad) {
  if (mad.header().is_response()) outstanding_requests_.erase(get_low_half(mad.header().tid));
  const size_t previous_count = outcomes.size();
  WirePacket packet{.address = from, .mad = mad};
  router_->route_from_wire(packet, now);
  process_pending_events();
  return get_last_reason_since(previous_count);
}

Reason RouterTestHarness::inject_with_pkey(Pkey pkey, const Mad& mad, Guid alias) {
  const std::vector<Pkey>& pkeys = router_->get_port().pkeys;
  WireAddress from{
      {.lid = kPeerLid, .qp = kGsiQp},
      PhysicalPkeyIndex(static_cast<uint16_t>(std::ranges::find(pkeys, pkey) - pkeys.begin()))};
  if (alias) {
    from.peer.has_grh = 1;
    from.peer.gid = make_alias_gid(kPeerGuid);
    from.gid_index = PhysicalGidIndex(
        static_cast<uint8_t>(std::ranges::find(sa_guids, alias) - sa_guids.begin()));
  }
  return inject_from_wire(from, mad);
}

Reason RouterTestHarness::respond_to(const SentMad& request) {
  Mad response = request.mad;
  response.convert_to_response(Status::ok);
  response.header().tid = Tid(uint64_t{7} << 32 | get_low_half(response.header().tid));
  return inject_from_wire(request.address, response);
}

bool RouterTestHarness::send_to_wire(const WireAddress& address, const Mad& mad,
                                     Milliseconds timeout, VfId sender) {
  if (!is_wire_up) return false;
  // The kernel rejects the TID of a request that is still outstanding.
  if (timeout > 0ms &&
      !outstanding_requests_.emplace(get_low_half(mad.header().tid), std::pair(now + timeout, mad))
           .second) {
    return false;
  }
  if (sender == VfId::none && timeout > 0ms) {
    sa_queue_.push_back({address, mad, timeout});
  } else {
    wire.push_back({address, mad, timeout});
  }
  return true;
}

Reason RouterTestHarness::send_to_guest(AttachmentId attachment, const GuestAddress& address,
                                        const Mad& mad) {
  if (attachment == AttachmentId::none) return Reason::guest_gone;
  inboxes_[attachment].push_back({address, 0ms, mad});
  return Reason::none;
}

bool RouterTestHarness::register_methods(const Registration& registration) {
  if (host_agents.contains(registration.agent_key)) return false;
  registered_methods[registration.agent_key] = registration.methods;
  if (!registration.methods) registered_methods.erase(registration.agent_key);
  return true;
}

void RouterTestHarness::record_event(const Event& event) {
  const bool is_teardown_response = event.wire_id && event.direction == Direction::in;
  if (event.is_internal && !is_teardown_response) return;
  outcomes.push_back({event.vf != nullptr ? event.vf->policy.name : "", event.verdict.action,
                      event.verdict.reason, event.direction});
}

void RouterTestHarness::handle_guid_info_request(Mad& mad) {
  const auto request = mad.view<SaMad<GuidInfoRecord>>();
  const uint8_t method = mad.header().method;
  const auto make_block_record = [&](size_t block) {
    GuidInfoRecord record{.lid = request.record.lid, .block = static_cast<uint8_t>(block)};
    std::copy_n(&sa_guids[block * kGuidsPerBlock], kGuidsPerBlock, record.guids.begin());
    return record;
  };
  mad.convert_to_response(Status::ok);
  if (method == UMAD_SA_METHOD_GET_TABLE) {
    for (size_t block = 0; block * kGuidsPerBlock < sa_guids.size(); ++block) {
      mad.append(to_bytes(make_block_record(block)));
    }
    return;
  }
  if (!sm_allows_aliases || request.record.block * kGuidsPerBlock >= sa_guids.size()) {
    mad.header().status =
        static_cast<uint16_t>(sm_allows_aliases ? Status::sa_no_records : Status::sa_denied);
    return;
  }
  for (size_t entry = 0; entry < kGuidsPerBlock; ++entry) {
    if (!request.has_components(GuidInfoRecord::get_guid_component(entry))) continue;
    Guid& slot = sa_guids.at(request.record.block * kGuidsPerBlock + entry);
    const Guid requested_guid = request.record.guids[entry];
    if (method == UMAD_SA_METHOD_DELETE) {
      slot = {};
    } else if (!requested_guid) {
      if (!slot) slot = Guid(++last_assigned_guid_);
    } else if (!remote_guids.contains(requested_guid) &&
               std::ranges::count(sa_guids, requested_guid) == 0) {
      slot = requested_guid;
    }
  }
  mad.view<SaMad<GuidInfoRecord>>().record = make_block_record(request.record.block);
}

bool RouterTestHarness::handle_sa_request(Mad& mad) {
  if (should_sa_ignore && should_sa_ignore(mad)) return false;
  if (mad.header().attr_id == GuidInfoRecord::kAttribute) {
    handle_guid_info_request(mad);
  } else if (mad.header().attr_id == PortInfoRecord::kAttribute) {
    mad.convert_to_response(Status::ok);
    mad.resize(sizeof(SaHeader));
    mad.append(
        to_bytes(PortInfoRecord{.port = {.guid_cap = static_cast<uint8_t>(sa_guids.size())}}));
    mad.append(Octets<4>());
  } else if (is_alias_check(mad)) {
    PathRecord& path = mad.view<SaMad<PathRecord>>().record;
    const Guid source = path.sgid.guid;
    path.dgid = make_alias_gid(Guid(0x101));  // The SM's GID.
    const bool is_local = std::ranges::contains(sa_guids, source);
    path.slid = is_local ? router_->get_port().lid : kPeerLid;
    mad.convert_to_response(is_local || remote_guids.contains(source) ? Status::ok
                                                                      : Status::sa_no_records);
  } else if (!sa_request_handler || !sa_request_handler(mad)) {
    const Guid destination = mad.view<SaMad<PathRecord>>().record.dgid.guid;
    const bool is_unknown = is_owner_query(mad) && !remote_guids.contains(destination);
    mad.convert_to_response(is_unknown ? Status::sa_no_records : Status::ok);
  }
  return true;
}

void RouterTestHarness::process_pending_events() {
  for (;;) {
    if (is_disk_writable && confirmed_serial_ != last_serial_) {
      aliases_on_disk_.clear();
      // Alias records are first in `stored_records_`.
      for (auto it = stored_records_.begin(); it != stored_records_.end() && it->index() == 0;
           ++it) {
        aliases_on_disk_.insert(std::get<0>(*it));
      }
      router_->on_stored(confirmed_serial_ = last_serial_, now);
      continue;
    }
    if (router_->get_next_deadline() <= now) {
      router_->advance(now);
      continue;
    }
    if (sa_queue_.empty()) return;
    WirePacket packet{.address = sa_queue_.front().address, .mad = sa_queue_.front().mad};
    sa_queue_.pop_front();
    internal_requests.push_back(packet.mad);
    if (!is_sm_responding || !handle_sa_request(packet.mad)) continue;
    outstanding_requests_.erase(get_low_half(packet.mad.header().tid));
    router_->route_from_wire(packet, now);
  }
}

}  // namespace madtun
