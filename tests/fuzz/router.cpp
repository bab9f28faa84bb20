// The fuzz targets that drive a router. FuzzEnvironment checks its invariants.
#include <random>

#include "mad/cm.hpp"
#include "mad/frame.hpp"
#include "mad/names.hpp"
#include "mad/secrets.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tests/fuzz/fuzz_environment.hpp"
#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun::fuzz {
namespace {

// The first byte of a step is kOpcodeCount * VF index + opcode. Lower opcodes send MADs.
enum Opcode : uint8_t {
  kAdvanceClock = 14,
  kInjectFault,
  kSetResponseBudget,
  kStartTask,
  kCancelTasks,
  kSendLateResponse,
  kOpcodeCount
};
constexpr uint8_t kTaskKindCount = 7, kCancellationKindCount = 6;
constexpr uint8_t kMaxResponseBudget = 24;

// Generates almost valid MADs, from value sets small enough that the MADs refer to each other.
class ScenarioGenerator {
 public:
  explicit ScenarioGenerator(Bytes bytes) : input_(bytes) {
    environment_.sa_request_handler = [this](Mad& mad) {
      if (mad.header().method == UMAD_SA_METHOD_GET_TABLE) convert_to_sa_response(mad);
      return mad.header().is_response();
    };
  }

  void run_steps() {
    constexpr size_t kMaxSteps = 100;
    for (size_t count = 0; count < kMaxSteps && !input_.empty(); ++count) {
      run_step();
      environment_.check_traffic();
    }
    environment_.check_final_state();
  }

 private:
  Gid choose_gid() {
    return make_alias_gid(
        input_.read_choice({get_vf_guid(), kPeerGuid, kBlueGuid, kRedGuid, kPortGuid}));
  }
  Gid choose_peer() {
    const Gid gid = choose_gid();
    return gid.guid == kPortGuid && input_.read_one_in(2) ? choose_address() : gid;
  }
  Gid choose_source_gid() {
    return input_.read_one_in(8) ? choose_gid() : make_alias_gid(get_vf_guid());
  }
  Guid get_vf_guid() const { return FuzzEnvironment::kGuids[vf_index_]; }
  Pkey choose_pkey() {
    return input_.read_choice({kBlue, kRed, kDefault, Pkey(0x10), Pkey(0xffff), Pkey()});
  }
  Lid choose_lid() { return input_.read_choice({kPeerLid, kLocalLid, kSmLid}); }
  CommId choose_comm_id() { return CommId((input_.read_byte() + 1) % 4); }
  Gid choose_mgid() {
    return Gid::make(input_.read_choice<uint64_t>({0xff12ULL << 48, 0xff12'401b'8010ULL << 16}),
                     Guid(input_.read_byte() % 3));
  }

  void corrupt_mad(Mad& mad) {
    while (input_.read_one_in(8)) {
      const uint8_t offset = input_.read_byte();
      mad.view<Octets<kMadSize>>()[offset] = input_.read_byte();
    }
  }

  Mad generate_sa_request(uint8_t method) {
    const uint64_t mask_mutation = input_.read_one_in(2) ? uint64_t{input_.read_struct<Be16>()} : 0;
    switch (input_.read_byte() % 8) {
      case 0:
      case 1:
        return make_sa_request(
            method, McMemberRecord::kToJoin ^ mask_mutation,
            McMemberRecord{.mgid = choose_mgid(),
                           .portgid = choose_source_gid(),
                           .pkey = choose_pkey(),
                           .scope_state = input_.read_choice<uint8_t>({1, 2, 3, 8})});
      case 2:
        return make_sa_request(method, ServiceRecord::kIdentity ^ mask_mutation,
                               ServiceRecord{.id = input_.read_byte() % 2U,
                                             .gid = choose_source_gid(),
                                             .pkey = choose_pkey(),
                                             .service_lease = input_.read_choice({~0U, 2U})});
      case 3:
        return make_sa_request(method, (PathRecord::kDgid | PathRecord::kSgid) ^ mask_mutation,
                               PathRecord{.dgid = choose_gid(),
                                          .sgid = choose_source_gid(),
                                          .dlid = choose_lid(),
                                          .slid = choose_lid(),
                                          .pkey = choose_pkey()});
      case 4:
        return make_sa_request(method, 0, InformInfo::make_wildcard(1, !input_.read_one_in(4)));
      case 5:
        return make_sa_request(method, mask_mutation, NodeRecord{.lid = choose_lid()});
      case 6:
        return make_sa_request(method, mask_mutation, PortInfoRecord{.lid = choose_lid()});
      default:
        return make_sa_request(method, mask_mutation, GuidInfoRecord{.lid = choose_lid()});
    }
  }

  template <class MakeRecord>
  void add_records(Mad& table, MakeRecord make_record) {
    constexpr size_t kStride = (sizeof(make_record()) + 7) / 8 * 8;
    table.view<SaHeader>().attr_offset = kStride / 8;
    for (size_t count = input_.read_byte() % 4; count > 0; --count) {
      table.append(to_bytes(make_record()));
      table.resize(table.size() + kStride - sizeof(make_record()));
    }
    table.write_rmpp_header();
  }

  void convert_to_sa_response(Mad& mad) {
    mad.convert_to_response(input_.read_one_in(16) ? Status::sa_no_resources : Status::ok);
    if (!is_sa_table(mad.header())) return;
    switch (mad.header().attr_id) {
      case McMemberRecord::kAttribute:
        return add_records(
            mad, [&] { return McMemberRecord{.mgid = choose_mgid(), .pkey = choose_pkey()}; });
      case ServiceRecord::kAttribute:
        return add_records(
            mad, [&] { return ServiceRecord{.gid = choose_gid(), .pkey = choose_pkey()}; });
      case PathRecord::kAttribute:
        return add_records(mad, [&] {
          return PathRecord{.dgid = choose_gid(),
                            .sgid = choose_gid(),
                            .dlid = choose_lid(),
                            .slid = choose_lid(),
                            .pkey = choose_pkey()};
        });
      case NodeRecord::kAttribute:
        return add_records(mad, [&] {
          NodeRecord record{.lid = choose_lid()};
          record.node.port_guid = choose_gid().guid;
          return record;
        });
      case LinkRecord::kAttribute:
        return add_records(mad, [&] { return LinkRecord{choose_lid(), 1, 1, choose_lid()}; });
      case PortInfoRecord::kAttribute:
        return add_records(mad,
                           [&] { return PortInfoRecord{.lid = choose_lid(), .port_number = 1}; });
      default:
        return add_records(mad, [&] { return GuidInfoRecord{.lid = choose_lid()}; });
    }
  }

  uint16_t choose_cm_attribute() {
    return static_cast<uint16_t>(UMAD_CM_ATTR_REQ +
                                 input_.read_byte() % (UMAD_CM_ATTR_APR - UMAD_CM_ATTR_REQ + 1));
  }

  Gid choose_address() {
    return FuzzEnvironment::get_address(input_.read_choice<size_t>({vf_index_, 1, 3, 4, 5}));
  }

  Mad make_connection_request(const Gid& from, const Gid& to) {
    const Mad request = make_request_without_addresses(from, to);
    if (input_.read_one_in(3)) return request;
    const Gid source = choose_address();
    return add_rdma_cm_header(request, make_service_id(PortSpace::tcp, 1),
                              RdmaCmHeader::make(source, 1, choose_address()));
  }

  Mad make_request_without_addresses(const Gid& from, const Gid& to) {
    if (input_.read_one_in(4)) {
      Mad sidr = make_cm_message(UMAD_CM_ATTR_SIDR_REQ, choose_comm_id(), {});
      sidr.view<CmSidrReq>().pkey = choose_pkey();
      return sidr;
    }
    Mad mad = make_cm_message(UMAD_CM_ATTR_REQ, choose_comm_id(), {});
    mad.view<CmReq>().pkey = mad.view<CmSidrReq>().pkey =
        choose_pkey();  // Valid as a REQ or a SIDR_REQ.
    mad.view<CmReq>().primary = {.local_lid = kLocalLid, .local_gid = from, .remote_gid = to};
    return mad;
  }

  // Returns a plausible reply to `mad`.
  Mad make_reply(Mad mad) {
    if (mad.header().mgmt_class == UMAD_CLASS_CM) {
      const CmIds ids = mad.view<CmIds>();
      const uint16_t message = choose_cm_attribute();
      if (message == UMAD_CM_ATTR_SIDR_REP) return make_cm_message(message, ids.local_comm_id, {});
      const bool is_first = ids.header.attr_id == UMAD_CM_ATTR_REQ;
      return make_cm_message(message, is_first ? choose_comm_id() : ids.remote_comm_id,
                             ids.local_comm_id);
    }
    is_sa(mad.header()) ? convert_to_sa_response(mad) : mad.convert_to_response(Status::ok);
    return mad;
  }

  Mad make_vendor_request() {
    return make_vendor_mad(input_.read_choice<uint8_t>({UMAD_METHOD_GET, UMAD_METHOD_SEND}), 0);
  }

  void send_mad(Lid to, Mad mad) {
    const uint16_t pkey_index = input_.read_choice<uint16_t>({0, 1, 0, 2});
    GuestAddress address = input_.read_one_in(2) ? make_gid_address(to, choose_gid(), pkey_index)
                                                 : make_lid_address(to, pkey_index);
    address.peer.qp = get_class_qp(mad.header().mgmt_class);
    // Unique to each VF, so that a misrouted response is detected.
    mad.header().tid = Tid(vf_index_ << 8 | input_.read_byte() % 4);
    corrupt_mad(mad);
    last_packet_ = {address, input_.read_choice<Milliseconds>({1s, 0ms, 10ms, 5s}), mad};
    last_vf_index_ = vf_index_;
    environment_.send_from_guest(vf_index_, address, mad, last_packet_.timeout);
  }

  void inject_mad(Lid from, Mad mad) {
    corrupt_mad(mad);
    environment_.receive_from_wire({{.lid = from,
                                     .qp = kGsiQp,
                                     .has_grh = input_.read_one_in(2),
                                     .gid = make_alias_gid(kPeerGuid)},
                                    PhysicalPkeyIndex(input_.read_choice<uint16_t>({1, 2, 0, 3})),
                                    PhysicalGidIndex(input_.read_choice<uint8_t>({1, 2, 3, 0, 9}))},
                                   mad);
  }

  template <class T>
  T choose_recent(const std::vector<T>& items) {
    return items[items.size() - 1 - input_.read_byte() % std::min<size_t>(items.size(), 3)];
  }

  void inject_peer_reply() {
    if (environment_.sent_mads.empty()) return;
    const RouterTestHarness::SentMad request = choose_recent(environment_.sent_mads);
    const Mad reply = make_reply(request.mad);
    // The invariants do not cover an SA that changes a response's method or attribute.
    if (!is_sa(reply.header()) && input_.read_one_in(4)) return inject_mad(choose_lid(), reply);
    environment_.receive_from_wire(request.address, reply);
  }

  void send_guest_reply() {
    if (environment_.delivered_mads.empty()) return;
    const auto [receiver, packet] = choose_recent(environment_.delivered_mads);
    Mad reply = make_reply(packet.mad);
    corrupt_mad(reply);
    environment_.send_from_guest(input_.read_one_in(8) ? vf_index_ : receiver, packet.address,
                                 reply);
  }

  void inject_fault() {
    Port port = make_test_port();
    switch (input_.read_byte() % 8) {
      case 0:
        return environment_.set_pkeys(vf_index_,
                                      {input_.read_choice({kRed, kBlue, Pkey(0x10)}), kDefault});
      case 1:
        return environment_.set_pkeys(vf_index_, {});
      case 2:
        return environment_.replace_process(vf_index_);
      case 3:
        return environment_.kill_and_restart();
      case 4:
        environment_.is_wire_up = !environment_.is_wire_up;
        return;
      case 5:
        environment_.is_sm_responding = !environment_.is_sm_responding;
        return;
      case 6:
        return environment_.get_router().on_sm_changed(environment_.now);
      default:
        if (input_.read_one_in(2)) port.state = LinkState::down;
        if (input_.read_one_in(2)) port.pkeys.pop_back();
        return environment_.set_port(port);
    }
  }

  void start_task() {
    const McMemberRecord membership{.mgid = Gid::make(0xff12ULL << 48, Guid(1)),
                                    .portgid = make_alias_gid(get_vf_guid()),
                                    .pkey = kBlue,
                                    .scope_state = 1};
    switch (input_.read_byte() % kTaskKindCount) {
      case 0:
        environment_.get_router().start_probe(environment_.now);
        break;
      case 1:
        environment_.start_reach_check(vf_index_, kPeerLid, {});
        break;
      case 2:
        environment_.start_reach_check(vf_index_, {}, choose_peer());
        break;
      case 3:
        environment_.toggle_function_vf();
        break;
      case 4:  // A join, then an SM change, after which the membership is verified.
        environment_.send_from_guest(
            vf_index_, make_lid_address(kSmLid),
            make_sa_request(UMAD_METHOD_SET, McMemberRecord::kToJoin, membership));
        environment_.check_traffic();
        if (!environment_.sent_mads.empty()) {
          RouterTestHarness::SentMad request = environment_.sent_mads.back();
          if (is_registration(request.mad.header())) {
            request.mad.convert_to_response(Status::ok);
            environment_.receive_from_wire(request.address, request.mad);
          }
        }
        environment_.get_router().on_sm_changed(environment_.now);
        break;
      case 5:
        environment_.send_from_guest(
            vf_index_, make_lid_address(kSmLid),
            make_sa_request(UMAD_METHOD_SET, 0, InformInfo::make_wildcard(1, true)));
        break;
      default:  // Leaves the VF's groups, releases its alias and registers it again.
        environment_.set_pkeys(vf_index_, {});
        environment_.set_pkeys(vf_index_, {kBlue, kDefault});
    }
    environment_.advance_clock(1ms);
  }

  void cancel_tasks() {
    switch (input_.read_byte() % kCancellationKindCount) {
      case 0:
        return environment_.get_router().on_sm_changed(environment_.now);
      case 1:
        return environment_.change_key();
      case 2:
        return environment_.set_pkeys(vf_index_, {});
      case 3:
        return environment_.toggle_function_vf();
      case 4:
        return environment_.close_wire();
      default:
        return environment_.kill_and_restart();
    }
  }

  void send_late_response() {
    if (environment_.withheld_requests.empty()) return;
    Mad mad = choose_recent(environment_.withheld_requests);
    // The invariants rely on the SA's GUID table, which such a response would contradict.
    if (mad.header().attr_id == GuidInfoRecord::kAttribute) return;
    convert_to_sa_response(mad);
    environment_.receive_from_wire({{.lid = kSmLid, .qp = kGsiQp}}, mad);
  }

  void run_step() {
    const uint8_t choice = input_.read_byte();
    vf_index_ = choice / kOpcodeCount % FuzzEnvironment::kVfCount;
    switch (choice % kOpcodeCount) {
      case 0:
        return send_mad(kSmLid,
                        generate_sa_request(input_.read_one_in(4) ? uint8_t{UMAD_SA_METHOD_DELETE}
                                                                  : uint8_t{UMAD_METHOD_SET}));
      case 1:
        return send_mad(
            kSmLid, generate_sa_request(input_.read_one_in(2) ? uint8_t{UMAD_METHOD_GET}
                                                              : uint8_t{UMAD_SA_METHOD_GET_TABLE}));
      case 2: {
        const Gid from = choose_source_gid();
        const Mad mad = make_connection_request(from, choose_gid());
        return send_mad(choose_lid(), mad);
      }
      case 3:
        return inject_mad(kPeerLid,
                          make_connection_request(make_alias_gid(kPeerGuid), choose_source_gid()));
      case 4: {
        const Mad mad = make_vendor_request();
        return send_mad(choose_lid(), mad);
      }
      case 5:
        return inject_mad(kPeerLid, make_vendor_request());
      case 6: {
        const auto mgmt_class = input_.read_choice<uint8_t>({0x01, 0x81, 0x04, 0x06});
        const auto attribute =
            input_.read_choice<uint16_t>({0x10, 0x11, 0x12, 0x14, 0x15, 0x16, 0x01});
        return send_mad(choose_lid(), Mad::make_request(mgmt_class, 1, UMAD_METHOD_GET, attribute));
      }
      case 7:
        return inject_mad(
            kSmLid, make_sa_request(
                        UMAD_METHOD_REPORT, 0,
                        Notice{.type_and_producer = 0x8300'0004,
                               .trap = input_.read_choice<uint16_t>({64, 66, 69, 128, 257}),
                               .issuer_lid = choose_lid(),
                               .subject = input_.read_one_in(2) ? choose_gid() : choose_mgid()}));
      case 8:
      case 9:
      case 10:
        return inject_peer_reply();
      case 11:
      case 12:
        return send_guest_reply();
      case 13:
        if (input_.read_one_in(4)) last_packet_.mad.header().attr_id = choose_cm_attribute();
        corrupt_mad(last_packet_.mad);
        return environment_.send_from_guest(last_vf_index_, last_packet_.address, last_packet_.mad,
                                            last_packet_.timeout);
      case kAdvanceClock:
        return environment_.advance_clock(input_.read_choice<Duration>({20ms, 1100ms, 6s, 40s}));
      case kSetResponseBudget:
        environment_.response_budget = input_.read_byte();
        if (environment_.response_budget > kMaxResponseBudget)
          environment_.response_budget = SIZE_MAX;
        return;
      case kStartTask:
        return start_task();
      case kCancelTasks:
        return cancel_tasks();
      case kSendLateResponse:
        return send_late_response();
      default:
        return inject_fault();
    }
  }

  Input input_;
  FuzzEnvironment environment_;
  size_t vf_index_ = 0;
  size_t last_vf_index_ = 0;
  GuestPacket last_packet_;
};

}  // namespace

void fuzz_router(Bytes bytes) { ScenarioGenerator(bytes).run_steps(); }

// Random inputs; and for each kind of Task, each kind of cancellation after each of its requests.
Seeds make_router_seeds() {
  std::mt19937 random(1);
  Seeds seeds(100);
  for (std::string& seed : seeds) {
    seed.resize(random() % 512);
    for (char& byte : seed) byte = static_cast<char>(random() % 3 == 0 ? 0 : random());
  }
  constexpr uint8_t kMaxSeedBudget = 9, kGidOfPeer = 1, kSixSeconds = 2;
  for (uint8_t task = 0; task < kTaskKindCount; ++task) {
    for (uint8_t cancellation = 0; cancellation < kCancellationKindCount; ++cancellation) {
      for (uint8_t budget = 0; budget <= kMaxSeedBudget; ++budget) {
        std::vector<uint8_t> steps{kSetResponseBudget, budget, kStartTask, task};
        if (task == 2) steps.push_back(kGidOfPeer);
        steps.append_range(std::initializer_list<uint8_t>{kCancelTasks, cancellation, kAdvanceClock,
                                                          kSixSeconds, kSendLateResponse});
        seeds.push_back(to_byte_string(steps));
      }
    }
  }
  return seeds;
}

// Uses the input as a MAD, from the wire and from each guest.
void fuzz_wire(Bytes bytes) {
  const Mad mad(bytes);
  const MadHeader& header = mad.header();
  require(!get_class_name(header.mgmt_class).empty() &&
              !get_status_name(header.get_status_code()).empty() &&
              !get_method_name(header.mgmt_class, header.method).empty() &&
              !get_attribute_name(header.mgmt_class, header.attr_id).empty(),
          "every class, status, method and attribute has a name");
  Mad masked = mad;
  mask_keys(masked);
  require(masked.size() == std::min(mad.size(), kMadSize), "masking keeps the first datagram");
  require(extract_mad(bytes).size() % kMadSize == 0, "a frame contains a complete MAD or none");

  FuzzEnvironment environment;
  const Lid peer = is_sa(header) ? kSmLid : kPeerLid;
  for (const uint8_t has_grh : {uint8_t{0}, uint8_t{1}}) {
    environment.receive_from_wire(
        {{.lid = peer, .qp = kGsiQp, .has_grh = has_grh, .gid = make_alias_gid(kPeerGuid)},
         PhysicalPkeyIndex(1),
         PhysicalGidIndex(1)},
        mad);
  }
  for (size_t vf = 0; vf < FuzzEnvironment::kVfCount; ++vf)
    environment.send_from_guest(vf, {{.lid = peer, .qp = get_class_qp(header.mgmt_class)}}, mad);
  environment.check_final_state();
}

// Uses the input as the SA's table response to a tenant's query, and to each query that the router
// sends to filter it.
void fuzz_sa_table(Bytes bytes) {
  const Mad table(bytes);
  const SaRecords records(table);
  for (size_t index = 0; index < records.size(); ++index) {
    require(records[index].data() + records[index].size() <= table.bytes().data() + table.size(),
            "records lie within their table");
  }
  const auto convert_to_response = [&](Mad& mad) {
    MadHeader header = mad.header();
    header.method |= UMAD_METHOD_RESP_MASK;
    header.status = table.header().status;
    mad = table;
    mad.header() = header;
    return true;
  };
  FuzzEnvironment environment;
  environment.sa_request_handler = convert_to_response;
  Mad query = make_sa_request(UMAD_SA_METHOD_GET_TABLE, 0, PathRecord());
  query.header().attr_id = table.header().attr_id;
  if (table.header().method == UMAD_METHOD_GET_RESP) query.header().method = UMAD_METHOD_GET;
  environment.send_from_guest(0, make_lid_address(kSmLid), query);
  environment.check_traffic();
  constexpr size_t kMaxResponseCount = 16;
  for (size_t index = 0; index < std::min(environment.sent_mads.size(), kMaxResponseCount);
       ++index) {
    RouterTestHarness::SentMad request = environment.sent_mads[index];
    convert_to_response(request.mad);
    environment.receive_from_wire(request.address, request.mad);
    environment.check_traffic();
  }
  environment.check_final_state();
}

}  // namespace madtun::fuzz
