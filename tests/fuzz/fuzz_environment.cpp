#include "tests/fuzz/fuzz_environment.hpp"

#include "demux/cm/connection_table.hpp"
#include "demux/cm/request_addresses.hpp"
#include "demux/sa/diagnostics/adapter_probe.hpp"
#include "demux/sa/diagnostics/reachability.hpp"
#include "mad/cm.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tests/unit/sriov/functions.hpp"

namespace madtun::fuzz {
namespace {

constexpr uint32_t kFirstSerial = 0x80000;
constexpr Guid kFunctionGuid{0xf1};
constexpr Duration kMaxTransactionTime = 70s;

bool is_req(const MadHeader& header) {
  return header.mgmt_class == UMAD_CLASS_CM && header.method == UMAD_METHOD_SEND &&
         header.attr_id == UMAD_CM_ATTR_REQ;
}

}  // namespace

FuzzEnvironment::FuzzEnvironment()
    : RouterTestHarness({}),
      policies_{make_vf_policy("blue", kGuids[0], {kBlue, kDefault}),
                make_vf_policy("red", kGuids[1], {kRed, Pkey(0x10)}),
                make_vf_policy("trusted", kGuids[2], {kBlue, kRed}),
                make_vf_policy("shared", {}, {kBlue, kDefault}),
                make_vf_policy("shared_red", {}, {kRed, kBlue})} {
  VfPolicy& trusted_policy = policies_[2];
  trusted_policy.sa_is_open = trusted_policy.may_diagnose = true;
  trusted_policy.rate = trusted_policy.window = trusted_policy.max_connections =
      trusted_policy.max_groups = 2;
  for (const size_t index : {1UZ, 3UZ, 4UZ}) {
    policies_[index].rdma_cm = true;
    policies_[index].addresses = {get_address(index)};
    if (kGuids[index] == kPortGuid) policies_[index].guid_mode = GuidMode::shared;
  }
  port_policy.own_cm = true;
  should_sa_ignore = [this](const Mad& request) {
    if (response_budget == 0) {
      withheld_requests.push_back(request);
      return true;
    }
    --response_budget;
    return false;
  };
  configure(policies_);
  for (size_t index = 0; index < kVfCount; ++index) {
    require(get_vf(policies_[index].name).is_usable, "every VF is usable after configuration");
    start_process(index);
  }
}

void FuzzEnvironment::start_process(size_t index) {
  if (!has_vf(index)) return;
  const Guest guest = processes_[index].guest = attach(policies_[index].name);
  processes_[index].tids.clear();
  if (policies_[index].rdma_cm) {
    get_router().attach_cm(guest.vf, guest.attachment, CmProcessId(1));
    get_router().claim_service(guest.vf, guest.attachment, ServiceClaim::for_address(0, {}), now);
  }
  for (const Mad& template_mad :
       {make_vendor_mad(UMAD_METHOD_GET, 0), make_vendor_mad(UMAD_METHOD_SEND, 0),
        make_cm_message(UMAD_CM_ATTR_REQ, {}, {}),
        make_sa_request(UMAD_METHOD_REPORT, 0, Notice())}) {
    listen(guest, template_mad);
  }
}

void FuzzEnvironment::replace_process(size_t index) {
  if (!has_vf(index)) return;
  get_router().detach(processes_[index].guest.vf, processes_[index].guest.attachment, now);
  start_process(index);
}

std::vector<VfPolicy> FuzzEnvironment::get_active_policies() const {
  std::vector<VfPolicy> vfs = policies_;
  std::erase_if(vfs, [](const VfPolicy& candidate) { return candidate.pkeys.empty(); });
  if (has_function_vf_)
    vfs.emplace_back(make_vf_policy("function", kFunctionGuid, {kBlue, kRed})).pci =
        kFunctionAddress;
  return vfs;
}

void FuzzEnvironment::set_function() {
  if (!has_function_vf_) return;
  get_router().set_function(get_vf("function").id, make_infiniband_function(kFunctionGuid), false,
                            now);
}

void FuzzEnvironment::toggle_function_vf() {
  has_function_vf_ = !has_function_vf_;
  configure(get_active_policies());
  set_function();
}

void FuzzEnvironment::change_key() {
  port_policy.sm_key = (port_policy.sm_key + 1) % 3;
  configure(get_active_policies());
}

void FuzzEnvironment::start_reach_check(size_t index, Lid lid, const Gid& gid) {
  if (!has_vf(index)) return;
  ++running_reach_count_;
  const auto check_result = [this](const Vf* source, const ReachResult& result) {
    require(running_reach_count_-- > 0, "a reachability check has at most one result");
    for (const Vf* reported_vf : {source, result.sibling}) {
      require(reported_vf == nullptr ||
                  std::ranges::contains(get_router().get_vfs().get_all(), reported_vf),
              "a reachability result refers only to existing VFs");
    }
  };
  get_router().check_reach({processes_[index].guest.vf, lid, gid, check_result}, now);
}

void FuzzEnvironment::set_pkeys(size_t index, std::vector<Pkey> pkeys) {
  const bool is_new = !has_vf(index);
  policies_[index].pkeys = std::move(pkeys);
  configure(get_active_policies());
  if (is_new) start_process(index);
  // A process with its own CM receives a DREQ or REJ for each connection in a removed partition.
  for (const GuestPacket& packet : pop_delivered_mads(processes_[index].guest)) {
    const uint16_t message = packet.mad.header().attr_id;
    const bool is_teardown = message == UMAD_CM_ATTR_DREQ || message == UMAD_CM_ATTR_REJ;
    if (!policies_[index].rdma_cm || !is_teardown) check_delivered(index, packet);
  }
}

void FuzzEnvironment::kill_and_restart() {
  pending_guest_verdicts_.clear();
  for (InboundMad& inbound : inbound_mads_) inbound.pending_verdict_count = 0;
  verdict_counts_.clear();
  running_reach_count_ = 0;
  restart(get_active_policies());
  set_function();
  for (size_t index = 0; index < kVfCount; ++index) start_process(index);
}

void FuzzEnvironment::send_from_guest(size_t index, const GuestAddress& to, Mad mad,
                                      Milliseconds timeout) {
  if (!has_vf(index)) return;
  if (mad.size() >= sizeof(MadHeader)) mad.header().resv = static_cast<uint16_t>(index + 1);
  GuestAddress unmarked = to;
  unmarked.peer.flow_label = 0;
  processes_[index].tids.insert(mad.header().tid);
  ++pending_guest_verdicts_[mad.header().tid];
  send(processes_[index].guest, unmarked, mad, timeout);
}

void FuzzEnvironment::receive_from_wire(WireAddress from, Mad mad) {
  mad.header().resv = 0;
  from.peer.flow_label = static_cast<uint32_t>(kFirstSerial + inbound_mads_.size());
  const std::vector<Pkey>& pkeys = get_router().get_port().pkeys;
  const size_t pkey = from.pkey_index.value(), gid = from.gid_index.value();
  inbound_mads_.push_back(
      {pkey < pkeys.size() ? pkeys[pkey] : Pkey(),
       from.peer.has_grh != 0 && gid < sa_guids.size() ? sa_guids[gid] : Guid()});
  inject_from_wire(from, mad);
}

FuzzEnvironment::InboundMad* FuzzEnvironment::find_inbound_mad(const Peer& peer) {
  return peer.flow_label >= kFirstSerial ? &inbound_mads_.at(peer.flow_label - kFirstSerial)
                                         : nullptr;
}

void FuzzEnvironment::record_event(const Event& event) {
  const MadHeader& header = event.mad->header();
  const bool is_failure =
      event.verdict.action == Action::refuse || event.verdict.action == Action::drop;
  require(is_failure == event.verdict.is_failure(),
          "a verdict has a reason if and only if it is a refusal or a drop");
  // `queue` is a MAD's own verdict, but the counters get only its later one, which has queue_time.
  if (event.vf != nullptr && event.verdict.action != Action::queue) ++verdict_counts_[event.vf->id];
  if (event.queue_time) return;  // It may be a retry, or a request that several guests share.
  if (event.direction == Direction::out) {
    if (!event.guest) return;
    require(--pending_guest_verdicts_[event.guest->tid] >= 0,
            "a guest's MAD has at most one verdict");
  } else if (InboundMad* inbound = find_inbound_mad(event.peer)) {
    if (event.vf != nullptr && is_sa(header) && header.method == UMAD_METHOD_REPORT) return;
    require(--inbound->pending_verdict_count >= 0, "an inbound MAD has at most one verdict");
  }
}

bool FuzzEnvironment::is_member(size_t index, Pkey pkey) const {
  return std::ranges::any_of(policies_[index].pkeys,
                             [&](Pkey vf_pkey) { return vf_pkey.partition() == pkey.partition(); });
}

void FuzzEnvironment::check_request_address(size_t index, const Mad& mad,
                                            Gid (RdmaCmHeader::*address)() const) const {
  if (mad.header().mgmt_class != UMAD_CLASS_CM || !is_connection_request(mad.header())) return;
  const RdmaCmHeader* const header = find_rdma_cm_header(mad);
  if (header == nullptr)
    return require(kGuids[index] != kPortGuid, "a shared VF's request has IP addresses");
  const VfPolicy& policy = policies_[index];
  require(std::ranges::contains(policy.addresses, (header->*address)()) &&
              get_requested_pkey(mad).partition() == policy.get_address_partition(),
          "a request has its VF's IP address, in that address's partition");
}

void FuzzEnvironment::check_sent(const SentMad& packet) const {
  const MadHeader& header = packet.mad.header();
  if (header.resv == 0 || is_smp_class(header.mgmt_class)) return;
  const size_t index = header.resv - 1;
  const Pkey pkey = make_test_port().pkeys.at(packet.address.pkey_index.value());
  const bool uses_default = is_sa(header) || header.mgmt_class == UMAD_CLASS_PERF_MGMT;
  require(uses_default ? pkey == kDefault : is_member(index, pkey),
          "a sent MAD's P_Key is in one of its VF's partitions");
  if (packet.address.peer.has_grh != 0) {
    require(sa_guids.at(packet.address.gid_index.value()) == kGuids[index],
            "a sent MAD's source GID is its VF's");
  }
  if (is_req(header)) {
    const auto& req = packet.mad.view<CmReq>();
    require(req.primary.local_gid.guid == kGuids[index] && is_member(index, req.pkey),
            "a sent REQ has its VF's GID and partition");
    require(req.ca_guid != kPortGuid, "a sent REQ does not have the host's CA GUID");
  }
  check_request_address(index, packet.mad, &RdmaCmHeader::get_source);
  const bool is_write = header.method == UMAD_METHOD_SET || header.method == UMAD_SA_METHOD_DELETE;
  require(!is_sa(header) || !is_write || kGuids[index] != kPortGuid,
          "a shared VF changes no SA record");
  if (!is_sa(header) || !is_write || policies_[index].sa_is_open) return;
  const Gid owner_gid = header.attr_id == McMemberRecord::kAttribute
                            ? packet.mad.view<SaMad<McMemberRecord>>().record.portgid
                            : packet.mad.view<SaMad<ServiceRecord>>().record.gid;
  require(owner_gid.guid == kGuids[index], "a tenant changes only its own SA records");
}

void FuzzEnvironment::check_delivered(size_t index, const GuestPacket& packet) {
  const MadHeader& header = packet.mad.header();
  if (header.is_response()) {
    require(processes_[index].tids.contains(header.tid),
            "a delivered response has the TID of one of the process's requests");
  }
  if (is_req(header)) {
    const auto& req = packet.mad.view<CmReq>();
    require(req.primary.remote_gid.guid == kGuids[index] && is_member(index, req.pkey),
            "a delivered REQ has its VF's GID and partition");
  }
  check_request_address(index, packet.mad, &RdmaCmHeader::get_destination);
  if (!is_sa(header)) {
    const InboundMad* const inbound = find_inbound_mad(packet.address.peer);
    if (inbound == nullptr) return;
    require(is_member(index, inbound->pkey),
            "a delivered MAD's P_Key is in one of its VF's partitions");
    require(!inbound->destination || inbound->destination == kGuids[index] || is_req(header),
            "a delivered MAD's destination GID is its VF's");
  } else if (is_sa_table(header) && !policies_[index].sa_is_open) {
    const SaRecords records(packet.mad);
    if (header.attr_id == McMemberRecord::kAttribute) {
      records.for_each<McMemberRecord>([&](const McMemberRecord& group) {
        require(is_member(index, group.pkey),
                "a tenant receives only its partitions' MCMemberRecords");
      });
    } else if (header.attr_id == ServiceRecord::kAttribute) {
      records.for_each<ServiceRecord>([&](const ServiceRecord& service) {
        require(!service.pkey || is_member(index, service.pkey),
                "a tenant receives only its partitions' ServiceRecords");
      });
    }
  }
}

void FuzzEnvironment::check_traffic() {
  require(is_stored_state_current(), "the stored records equal Router::save()");
  for (SentMad& packet : pop_sent_mads()) {
    check_sent(packet);
    sent_mads.push_back(std::move(packet));
  }
  for (size_t index = 0; index < kVfCount; ++index) {
    for (GuestPacket& packet : pop_delivered_mads(processes_[index].guest)) {
      check_delivered(index, packet);
      delivered_mads.emplace_back(index, std::move(packet));
    }
  }
}

void FuzzEnvironment::check_final_state() {
  check_traffic();
  is_wire_up = is_sm_responding = true;
  sa_request_handler = nullptr;
  should_sa_ignore = nullptr;
  for (const Time end = now + kMaxTransactionTime; now < end;) {
    advance_clock(get_router().get_transaction_count() == 0 &&
                          !get_router().get_probe_result().is_running
                      ? 1ms
                      : 5s);
    if (get_router().get_transaction_count() == 0 && !get_router().get_probe_result().is_running)
      break;
  }
  check_traffic();
  require(!get_router().get_probe_result().is_running, "the adapter probe completes");
  require(running_reach_count_ == 0, "every reachability check completes");
  require(get_router().get_transaction_count() == 0, "every transaction completes");
  for (const auto& [tid, pending_verdict_count] : pending_guest_verdicts_)
    require(pending_verdict_count == 0, "every guest MAD has a verdict");
  for (const InboundMad& inbound : inbound_mads_)
    require(inbound.pending_verdict_count == 0, "every inbound MAD has a verdict");
  for (const Vf* checked_vf : get_router().get_vfs().get_all()) {
    const Flow& flow = checked_vf->flow;
    require(flow.request_count + flow.in_flight_count + flow.inbound_count == 0 &&
                flow.queued_requests.empty(),
            "a VF's request counts return to zero");
    uint64_t verdict_count = 0;
    for (const Counters::Row& row : checked_vf->counters.rows) verdict_count += row.count;
    require(verdict_count == verdict_counts_[checked_vf->id], "every verdict is counted once");
  }
  get_router().get_connections().for_each([&](const Connection& connection) {
    require(connection.state == CmState::established ||
                (connection.deadline != kNever && connection.deadline + 2s > now),
            "only an established connection exists after its deadline");
  });

  configure({});
  advance_clock(5s);
  const PersistentState saved_state = get_router().save();
  require(get_router().get_connections().size() == 0 && saved_state.requests.empty() &&
              get_router().get_transaction_count() == 0,
          "no connection, stored request or transaction remains after its VF is removed");
}

}  // namespace madtun::fuzz
