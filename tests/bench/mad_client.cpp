// mad_client KIND IN_FLIGHT COUNT [TIMEOUT_MS [LID...]]: sends requests through the preloaded
// libibumad, and verifies the responses. KIND is one of
//   echo    a vendor Get to an EchoFabric's peer
//   long    the same, of 64 KiB
//   node    the SA, for the node at LID 4
//   nodes   the SA, for all nodes
//   path    the SA, for a path to the node at LID 4
//   paths   the SA, for the paths to all ports
//   nopath  the same, with an MTU that no path has, and each for another service ID
//   launch  the SA, for a path to each host of lab/fat-tree in order, from the sixth
//   job     the same as RDMA-CM sends it, in the partition that spans lab/fat-tree
//   ports   the same, each for another service ID
//   lids    the SA, for a path to each LID in that partition
//   group   the SA, to join a new multicast group and then to leave it
//   cm      an EchoFabric's peer, to connect and then to disconnect
//   hold    the same, to connect, and to stay connected until it is killed
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <iostream>
#include <set>
#include <string_view>
#include <thread>
#include <vector>

#include "mad/umad_address.hpp"
#include "tests/bench/echo_fabric.hpp"
#include "tests/bench/measure.hpp"

namespace madtun {
namespace {

constexpr Guid kLabPeer{0x0002c90300000401};
constexpr uint64_t kGroupPrefix = 0xff15'1234'0000'0000;
constexpr size_t kLongMadSize = 65536;
constexpr Pkey kJobPkey{0x8100};
constexpr uint64_t kServiceId = get_component_bit(0) | get_component_bit(1),
                   kServiceIdAndMtu = kServiceId | get_component_bit(16) | get_component_bit(17),
                   kReversibleAndQosClass = get_component_bit(11) | get_component_bit(14);
constexpr uint64_t kTcpServiceId = 0x0106'4000;
constexpr uint8_t kMtuOver2048 = UMAD_SA_SELECTOR_GREATER_THAN << UMAD_SA_SELECTOR_SHIFT | 4;

Guid get_launch_target(uint64_t serial) { return Guid(0x0002c90300000601 + (serial << 8)); }

class Client {
 public:
  Client(std::string_view kind, int timeout_ms, std::vector<Lid> lids)
      : timeout_ms_(timeout_ms),
        lids_(std::move(lids)),
        is_launch_(kind == "launch" || kind == "job" || kind == "ports"),
        varies_service_id_(kind == "ports"),
        expects_no_records_(kind == "nopath"),
        keeps_connections_(kind == "hold") {
    if (keeps_connections_) kind = "cm";
    umad_port_t port{};
    if (umad_get_port(nullptr, 0, &port) < 0 || (port_ = umad_open_port(nullptr, 0)) < 0) {
      throw std::runtime_error("cannot open the default umad port");
    }
    local_gid_ = Gid::make(be64toh(port.gid_prefix), Guid(be64toh(port.port_guid)));
    local_pkey_ = Pkey(port.pkeys[0]);
    GuestAddress to{{.lid = Lid(static_cast<uint16_t>(port.sm_lid)), .qp = kGsiQp}};
    umad_release_port(&port);

    const Gid peer = Gid::make(local_gid_.prefix.value(), kLabPeer);
    Mad mad = Mad::make_request(Echo::kClass, 1, UMAD_METHOD_GET, 0);
    if (kind == "node") {
      mad = make_sa_request(UMAD_METHOD_GET, NodeRecord::kLid,
                            NodeRecord{.lid = EchoFabric::kPeerLid});
    } else if (kind == "nodes") {
      mad = make_sa_request(UMAD_SA_METHOD_GET_TABLE, 0, NodeRecord());
    } else if (kind == "paths" || kind == "nopath") {
      mad = make_sa_request(
          UMAD_SA_METHOD_GET_TABLE,
          PathRecord::kSgid | PathRecord::kPathCount | (expects_no_records_ ? kServiceIdAndMtu : 0),
          PathRecord{.sgid = local_gid_,
                     .reversible_numpath = 1,
                     .mtu = expects_no_records_ ? kMtuOver2048 : uint8_t{0}});
    } else if (kind == "path" || kind == "launch") {
      mad = make_sa_request(UMAD_METHOD_GET, PathRecord::kSgid | PathRecord::kDgid,
                            PathRecord{.dgid = peer, .sgid = local_gid_});
    } else if (kind == "job" || kind == "ports") {
      mad = make_sa_request(UMAD_METHOD_GET,
                            PathRecord::kSgid | PathRecord::kDgid | PathRecord::kPkey |
                                PathRecord::kPathCount | kServiceId | kReversibleAndQosClass,
                            PathRecord{.service_id = kTcpServiceId,
                                       .dgid = peer,
                                       .sgid = local_gid_,
                                       .reversible_numpath = 0x81,
                                       .pkey = kJobPkey});
    } else if (kind == "lids") {
      mad = make_sa_request(UMAD_METHOD_GET,
                            PathRecord::kSgid | PathRecord::kDlid | PathRecord::kPkey,
                            PathRecord{.sgid = local_gid_, .pkey = kJobPkey});
    } else if (kind == "group") {
      mad = make_sa_request(
          UMAD_METHOD_SET, McMemberRecord::kToJoin | McMemberRecord::kToCreate,
          McMemberRecord{.portgid = local_gid_, .pkey = local_pkey_, .scope_state = 1});
    } else if (kind == "cm") {
      mad = make_cm_message(UMAD_CM_ATTR_REQ, {}, {});
      mad.view<CmReq>().pkey = local_pkey_;
      mad.view<CmReq>().primary = {EchoFabric::kOwnLid, EchoFabric::kPeerLid, local_gid_, peer};
      to.peer = {.lid = EchoFabric::kPeerLid, .qp = kGsiQp};
    } else {
      mad.view<Echo>().oui = UMAD_OPENIB_OUI;
      mad.view<Echo>().requester = local_gid_.guid;
      to.peer = {.lid = EchoFabric::kPeerLid, .qp = kGsiQp, .has_grh = 1, .gid = peer};
    }
    if (kind == "long") {
      mad.write_rmpp_header();
      request_.resize(kLongMadSize);
    }
    std::array<long, 16 / sizeof(long)> sends{1 << UMAD_METHOD_SEND};
    agent_ = umad_register(port_, mad.header().mgmt_class, mad.header().class_version,
                           kind == "cm" ? 0 : 1, kind == "cm" ? sends.data() : nullptr);
    if (agent_ < 0) throw std::runtime_error("umad_register failed");
    request_.umad().addr = to_umad(to);
    request_.as<Octets<kMadSize>>() = mad.view<Octets<kMadSize>>();
  }

  void send(uint64_t serial) {
    request_.as<MadHeader>().tid = Tid(serial);
    if (is_cm()) {
      request_.as<CmIds>().local_comm_id = CommId(static_cast<uint32_t>(serial + 1));
      connecting_.insert(request_.as<CmIds>().local_comm_id);
    } else if (!is_sa(request_.as<MadHeader>())) {
      request_.as<Echo>().serial = serial;
    } else if (request_.as<MadHeader>().attr_id == McMemberRecord::kAttribute) {
      request_.as<SaMad<McMemberRecord>>().record.mgid = Gid::make(kGroupPrefix, Guid(serial));
    } else if (expects_no_records_) {  // Identical queries would share one request.
      request_.as<SaMad<PathRecord>>().record.service_id = serial;
    } else if (is_launch_) {
      PathRecord& path = request_.as<SaMad<PathRecord>>().record;
      path.dgid.guid = get_launch_target(serial);
      if (varies_service_id_) path.service_id = kTcpServiceId + serial;
    } else if (!lids_.empty()) {
      request_.as<SaMad<PathRecord>>().record.dlid = lids_.at(serial);
    }
    post(request_);
  }

  Outcome receive() {
    if (is_cm()) return process_cm_messages();
    for (;;) {
      const Outcome outcome = receive_response();
      const auto& header = reply_.as<MadHeader>();
      if (outcome != Outcome::verified || header.attr_id != McMemberRecord::kAttribute ||
          header.method != UMAD_METHOD_GET_RESP) {
        return outcome;
      }
      Buffer leave = request_;
      leave.as<MadHeader>().method = UMAD_SA_METHOD_DELETE;
      leave.as<MadHeader>().tid = header.tid;
      leave.as<SaMad<McMemberRecord>>().record = reply_.as<SaMad<McMemberRecord>>().record;
      post(leave);
    }
  }

 private:
  struct Buffer {
    ib_user_mad& umad() { return *reinterpret_cast<ib_user_mad*>(bytes.data()); }
    template <class T>
    T& as() {
      return *reinterpret_cast<T*>(&bytes[sizeof(ib_user_mad)]);
    }
    int get_mad_size() const { return static_cast<int>(bytes.size() - sizeof(ib_user_mad)); }
    void resize(size_t mad_size) { bytes.resize(sizeof(ib_user_mad) + mad_size); }

    std::vector<uint8_t> bytes = std::vector<uint8_t>(sizeof(ib_user_mad) + kMadSize);
  };

  bool is_cm() { return request_.as<MadHeader>().mgmt_class == UMAD_CLASS_CM; }

  void post(Buffer& buffer) {
    while (umad_send(port_, agent_, &buffer.umad(), buffer.get_mad_size(),
                     is_cm() ? 0 : timeout_ms_, 0) < 0) {
      if (errno != ENOMEM) throw std::runtime_error("umad_send failed");
      std::this_thread::sleep_for(1ms);  // The send ring is full.
    }
  }

  // A CM message is not a request, so no lower layer reports its loss. If nothing is received for
  // timeout_ms_, every pending connection counts as timed out.
  Outcome process_cm_messages() {
    for (int length = kMadSize; lost_count_ == 0;) {
      if (umad_recv(port_, &reply_.umad(), &length, timeout_ms_) < 0) {
        lost_count_ = connecting_.size();
        connecting_.clear();
        break;
      }
      const CmIds ids = reply_.as<CmIds>();
      if (!connecting_.contains(ids.remote_comm_id)) continue;
      if (ids.header.attr_id != UMAD_CM_ATTR_REP) {
        connecting_.erase(ids.remote_comm_id);
        return ids.header.attr_id == UMAD_CM_ATTR_DREP ? Outcome::verified : Outcome::refused;
      }
      for (const uint16_t message : {UMAD_CM_ATTR_RTU, UMAD_CM_ATTR_DREQ}) {
        Buffer next = request_;
        next.as<Octets<kMadSize>>() =
            make_cm_message(message, ids.remote_comm_id, ids.local_comm_id)
                .view<Octets<kMadSize>>();
        post(next);
        if (keeps_connections_) {
          connecting_.erase(ids.remote_comm_id);
          return Outcome::verified;
        }
      }
    }
    --lost_count_;
    return Outcome::timed_out;
  }

  Outcome receive_response() {
    int length = reply_.get_mad_size();
    while (umad_recv(port_, &reply_.umad(), &length, timeout_ms_ + 20'000) < 0) {
      if (errno != ENOSPC) throw std::runtime_error("a request was neither answered nor timed out");
      reply_.resize(static_cast<size_t>(length));
    }
    const auto& header = reply_.as<MadHeader>();
    if (reply_.umad().status != 0) return Outcome::timed_out;
    if (header.get_status_code() != Status::ok) return Outcome::refused;
    return header.is_response() && is_expected_response(header, length) ? Outcome::verified
                                                                        : Outcome::wrong;
  }

  bool is_expected_response(const MadHeader& header, int length) {
    if (is_sa(header) && header.method == UMAD_SA_METHOD_GET_TABLE_RESP)
      return expects_no_records_ == (static_cast<size_t>(length) <= sizeof(SaHeader));
    if (header.attr_id == NodeRecord::kAttribute)
      return reply_.as<SaMad<NodeRecord>>().record.node.port_guid == kLabPeer;
    if (header.attr_id == PathRecord::kAttribute) {
      const PathRecord& path = reply_.as<SaMad<PathRecord>>().record;
      if (is_launch_)
        return path.sgid == local_gid_ &&
               path.dgid.guid == get_launch_target(get_low_half(header.tid));
      return path.sgid == local_gid_ &&
             path.dlid ==
                 (lids_.empty() ? EchoFabric::kPeerLid : lids_.at(get_low_half(header.tid)));
    }
    if (header.attr_id == McMemberRecord::kAttribute) {
      const McMemberRecord& member = reply_.as<SaMad<McMemberRecord>>().record;
      return member.portgid == local_gid_ && member.mgid.guid == Guid(get_low_half(header.tid));
    }
    const auto& echo = reply_.as<Echo>();
    return echo.requester == local_gid_.guid && echo.observed_source == local_gid_.guid &&
           echo.observed_pkey == local_pkey_ && echo.serial == get_low_half(header.tid);
  }

  int timeout_ms_;
  std::vector<Lid> lids_;
  bool is_launch_;
  bool varies_service_id_;
  bool expects_no_records_;
  bool keeps_connections_;
  int port_ = -1;
  int agent_ = -1;
  Gid local_gid_;
  Pkey local_pkey_;
  Buffer request_, reply_;
  std::set<CommId> connecting_;
  size_t lost_count_ = 0;
};

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> args(argv, argv + argc);
    std::vector<madtun::Lid> lids;
    for (size_t index = 5; index < args.size(); ++index)
      lids.emplace_back(static_cast<uint16_t>(std::stoul(args[index])));
    madtun::Client client(args.at(1), argc > 4 ? std::stoi(args[4]) : 5000, std::move(lids));
    std::cerr << "mad_client: open\n";
    madtun::measure_round_trips(
        std::stoul(args.at(2)), std::stoul(args.at(3)),
        [&](uint64_t serial) { client.send(serial); }, [&] { return client.receive(); });
    if (args[1] == "hold" && std::cout.flush()) pause();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "mad_client: " << error.what() << '\n';
    return 1;
  }
}
