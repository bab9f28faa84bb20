#include "tests/fleet/model_sa.hpp"

#include <algorithm>

namespace madtun::fleet {
namespace {

constexpr int kMeasuredHostCount = 2000;
constexpr Duration kLookupCost = 55us, kWriteCost = 100us, kPathCost = 4us;
// At kMeasuredHostCount. OpenSM scans its nodes for these.
constexpr Duration kNodeScanCost = 300us, kGuidScanCost = 350us;
constexpr Guid kModelSmGuid{0x0200'0000'0000'0001};

// Appends `record` to a table, or stores it as the one record of any other response.
template <WireFormat Record>
void add_record(Mad& response, const Record& record) {
  response.view<SaHeader>().attr_offset = (sizeof record + 7) / 8;
  if (!is_sa_table(response.header())) return void(response.view<SaMad<Record>>().record = record);
  response.append(to_bytes(record));
  response.resize(response.size() + (8 - sizeof record % 8) % 8);
}

}  // namespace

void ModelSa::clear_records() {
  for (size_t host = 0; host < hosts_.size(); ++host) hosts_[host] = {{get_host_guid(host)}};
}

Duration ModelSa::scale_by_size(Duration cost) const {
  return kLookupCost + (cost - kLookupCost) * std::ssize(hosts_) / kMeasuredHostCount;
}

std::optional<size_t> ModelSa::find_host(Guid guid) const {
  const size_t host = (guid.value() - get_host_guid(0).value()) >> 8;
  if (host >= hosts_.size() || !std::ranges::contains(hosts_[host].guids, guid))
    return std::nullopt;
  return host;
}

Duration ModelSa::handle_path_request(Mad& mad) const {
  const SaMad<PathRecord> query = mad.view<SaMad<PathRecord>>();
  const bool has_dgid = query.has_components(PathRecord::kDgid);
  const bool is_to_sm =
      has_dgid ? query.record.dgid.guid == kModelSmGuid : query.record.dlid == kModelSmLid;
  const std::optional<size_t> source = find_host(query.record.sgid.guid);
  std::optional<size_t> destination;
  if (has_destination(query))
    destination = has_dgid ? find_host(query.record.dgid.guid) : query.record.dlid.value() - 2;
  if (!source || (has_destination(query) && !is_to_sm && !destination)) {
    mad.convert_to_response(Status::sa_invalid_gid);
    return kLookupCost;
  }

  mad.convert_to_response(Status::ok);
  PathRecord path = query.record;
  path.slid = get_host_lid(*source);
  size_t path_count = 0;
  const auto add_path = [&](Lid lid, Guid guid) {
    path.dlid = lid;
    path.dgid = make_fleet_gid(guid);
    add_record(mad, path);
    ++path_count;
  };
  if (is_to_sm) {
    add_path(kModelSmLid, kModelSmGuid);
  } else if (has_dgid) {
    add_path(get_host_lid(*destination), query.record.dgid.guid);
  } else {
    const size_t end = destination ? *destination + 1 : hosts_.size();
    for (size_t host = destination.value_or(0); host < end; ++host) {
      for (const Guid guid : hosts_.at(host).guids) {
        if (guid) add_path(get_host_lid(host), guid);
      }
    }
  }
  return has_dgid ? kLookupCost : 3 * kLookupCost + kPathCost * static_cast<int64_t>(path_count);
}

Duration ModelSa::handle_guid_request(size_t host, Mad& mad) {
  const SaMad<GuidInfoRecord> request = mad.view<SaMad<GuidInfoRecord>>();
  const bool is_write = is_sa_write(mad.header());
  GuidBlock& guids = hosts_[host].guids;
  for (size_t slot = 1; slot < guids.size() && is_write; ++slot) {
    if (request.has_components(GuidInfoRecord::get_guid_component(slot)))
      guids[slot] = mad.header().method == UMAD_METHOD_SET ? request.record.guids[slot] : Guid();
  }
  mad.convert_to_response(Status::ok);
  add_record(mad, GuidInfoRecord{.lid = get_host_lid(host), .guids = guids});
  return is_write ? kWriteCost : scale_by_size(kGuidScanCost);
}

// A group is found only by its members, so to a guest's join every group appears to be new.
Duration ModelSa::handle_member_request(size_t host, Mad& mad) {
  const McMemberRecord record = mad.view<SaMad<McMemberRecord>>().record;
  const uint8_t method = mad.header().method;
  auto& memberships = hosts_[host].memberships;
  if (method == UMAD_SA_METHOD_GET_TABLE) {
    mad.convert_to_response(Status::ok);
    for (const auto& [key, membership] : memberships) {
      if (key.first == record.portgid.guid) add_record(mad, membership);
    }
    return scale_by_size(kNodeScanCost);
  }
  if (method == UMAD_METHOD_GET) {
    mad.convert_to_response(Status::sa_no_records);
    return kLookupCost;
  }
  const bool is_valid = find_host(record.portgid.guid) == host;
  memberships.erase({record.portgid.guid, record.mgid});
  if (is_valid && method == UMAD_METHOD_SET)
    memberships.insert({{record.portgid.guid, record.mgid}, record});
  mad.convert_to_response(is_valid ? Status::ok : Status::sa_invalid);
  return kWriteCost;
}

Duration ModelSa::handle_request(size_t host, Mad& mad) {
  const uint16_t attribute = mad.header().attr_id;
  if (attribute == PathRecord::kAttribute) return handle_path_request(mad);
  if (attribute == GuidInfoRecord::kAttribute) return handle_guid_request(host, mad);
  if (attribute == McMemberRecord::kAttribute) return handle_member_request(host, mad);
  mad.convert_to_response(Status::ok);
  switch (attribute) {
    case PortInfoRecord::kAttribute:
      add_record(mad,
                 PortInfoRecord{.lid = get_host_lid(host), .port = {.guid_cap = kGuidsPerBlock}});
      return scale_by_size(kNodeScanCost);
    case LinkRecord::kAttribute:
      add_record(mad, LinkRecord{.from_lid = get_host_lid(host), .to_lid = kModelSmLid});
      return scale_by_size(kNodeScanCost);
    case UMAD_SA_ATTR_SWITCH_INFO_REC:  // Its sixth word is LinearFDBTop.
      add_record(mad,
                 std::array<Lid, 6>{kModelSmLid, {}, {}, {}, {}, get_host_lid(hosts_.size() - 1)});
      return kLookupCost;
    case UMAD_ATTR_CLASS_PORT_INFO:
    case InformInfo::kAttribute:
    case ServiceRecord::kAttribute:
      return kLookupCost;
    default:
      throw std::logic_error("the model SA lacks attribute " + std::to_string(attribute));
  }
}

}  // namespace madtun::fleet
