// A fake fabric: an SA that registers aliases, has a path to the peer and grants every join, and a
// peer that responds to every Get and accepts every connection.
#pragma once

#include <algorithm>

#include "mad/cm.hpp"
#include "mad/packet.hpp"
#include "mad/sa_records.hpp"

namespace madtun {

// The echo payload. The peer sets the observed_* fields from the request's addressing.
struct Echo {
  static constexpr uint8_t kClass = 0x32;

  RmppMad rmpp;
  Be32 oui;
  Guid requester;
  Be64 serial;
  Guid observed_source;
  Pkey observed_pkey;
};

class EchoFabric {
 public:
  static constexpr Lid kSmLid{1}, kOwnLid{2}, kPeerLid{4};
  static constexpr size_t kGuids = 248;

  // With the default partition, and 0x8001 to 0x807f.
  EchoFabric() {
    for (uint16_t partition = 1; partition < 128; ++partition)
      port_.pkeys.push_back(Pkey::full(Partition(partition)));
    guids_[0] = port_.guid;
  }

  const Port& get_port() const { return port_; }

  static bool has_response(const MadHeader& header) {
    return header.mgmt_class != UMAD_CLASS_CM || header.attr_id == UMAD_CM_ATTR_REQ ||
           header.attr_id == UMAD_CM_ATTR_DREQ;
  }

  // Converts a request to its response in place.
  void respond(const WireAddress& from, Mad& mad) {
    if (is_sa(mad.header())) return respond_as_sa(mad);
    if (mad.header().mgmt_class == UMAD_CLASS_CM) return respond_as_cm(mad);
    mad.header().method = UMAD_METHOD_GET_RESP;
    mad.view<Echo>().observed_source = guids_[from.gid_index.value()];
    mad.view<Echo>().observed_pkey = port_.pkeys[from.pkey_index.value()];
  }

 private:
  GuidInfoRecord get_guid_block(size_t number) const {
    GuidInfoRecord record{.block = static_cast<uint8_t>(number)};
    std::copy_n(&guids_[number * kGuidsPerBlock], kGuidsPerBlock, record.guids.begin());
    return record;
  }

  // The peer is stateless, so it reuses the requester's id as its local id.
  static void respond_as_cm(Mad& mad) {
    const CmIds ids = mad.view<CmIds>();
    mad = make_cm_message(
        ids.header.attr_id == UMAD_CM_ATTR_REQ ? UMAD_CM_ATTR_REP : UMAD_CM_ATTR_DREP,
        ids.local_comm_id, ids.local_comm_id);
  }

  void respond_as_sa(Mad& mad) {
    const auto request = mad.view<SaMad<GuidInfoRecord>>();
    PathRecord path = mad.view<SaMad<PathRecord>>().record;
    const MadHeader header = mad.header();
    mad.convert_to_response(Status::ok);
    if (header.attr_id == PortInfoRecord::kAttribute) {
      mad.resize(sizeof(SaHeader));
      mad.append(to_bytes(PortInfoRecord{.port = {.guid_cap = kGuids}}));
      mad.append(Octets<4>());
    } else if (header.attr_id == McMemberRecord::kAttribute && header.method == UMAD_METHOD_GET) {
      mad.header().status = static_cast<uint16_t>(Status::sa_no_records);
    } else if (header.attr_id == PathRecord::kAttribute) {
      path.slid = kOwnLid;
      path.dlid = kPeerLid;
      if (is_sa_table(mad.header())) mad.resize(sizeof(SaMad<PathRecord>));
      mad.view<SaHeader>().attr_offset = sizeof path / 8;
      mad.view<SaMad<PathRecord>>().record = path;
    } else if (header.attr_id == GuidInfoRecord::kAttribute && is_sa_table(mad.header())) {
      for (size_t number = 0; number < kGuids / kGuidsPerBlock; ++number)
        mad.append(to_bytes(get_guid_block(number)));
    } else if (header.attr_id == GuidInfoRecord::kAttribute) {
      for (size_t entry = 0; entry < kGuidsPerBlock; ++entry) {
        if (!request.has_components(GuidInfoRecord::get_guid_component(entry))) continue;
        guids_[request.record.block * kGuidsPerBlock + entry] =
            header.method == UMAD_METHOD_SET ? request.record.guids[entry] : Guid();
      }
      mad.view<SaMad<GuidInfoRecord>>().record = get_guid_block(request.record.block);
    }
  }

  Port port_{{.state = LinkState::active,
              .lid = kOwnLid,
              .sm_lid = kSmLid,
              .subnet_prefix = kDefaultSubnetPrefix,
              .guid = Guid(0x201)},
             {Pkey::limited(kDefaultPartition)}};
  std::array<Guid, kGuids> guids_{};
};

}  // namespace madtun
