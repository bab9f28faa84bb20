#include "demux/sa/filter/record_filters.hpp"

#include <algorithm>
#include <cstring>

namespace madtun {
namespace {

// Each overload returns whether `record` is visible to the tenant, and virtualises its fields.

bool filter_record(TenantView& view, const Mad& /*query*/, NodeRecord& record) {
  if (view.get_port().has_lid(record.lid)) virtualise_attribute(record.node, view.get_vf().view);
  return view.is_visible({record.lid, record.node.port_guid});
}

bool filter_record(TenantView& view, const Mad& /*query*/, PortInfoRecord& record) {
  record.port.mkey = 0;
  if (view.get_port().has_lid(record.lid)) virtualise_attribute(record.port, view.get_vf().view);
  return view.is_port_visible(record.lid, record.port_number,
                              LinkState(record.port.get_state()) == LinkState::down);
}

bool filter_record(TenantView& view, const Mad& query, GuidInfoRecord& record) {
  const auto& request = query.view<SaMad<GuidInfoRecord>>();
  for (size_t entry = 0; entry < kGuidsPerBlock; ++entry) {
    if (record.block != 0 || entry != 0) record.guids[entry] = {};
    // A match on a hidden alias would reveal that alias.
    if (request.has_components(GuidInfoRecord::get_guid_component(entry)) && !record.guids[entry])
      return false;
  }
  if (record.block == 0 && view.get_port().has_lid(record.lid))
    record.guids[0] = view.get_vf().view.guid;
  return view.is_visible({record.lid});
}

bool filter_record(TenantView& view, const Mad& /*query*/, SmInfoRecord& record) {
  record.sm.sm_key = 0;
  return view.is_visible({record.lid});
}

bool filter_record(TenantView& view, const Mad& /*query*/, McMemberRecord& record) {
  return view.get_vf().pkeys.has_partition(record.pkey.partition()) &&
         (!record.portgid || record.portgid.guid == view.get_vf().view.guid);
}

// A service record with P_Key 0 is public, but reveals its host to a VF that is in no partition.
bool filter_record(TenantView& view, const Mad& /*query*/, ServiceRecord& record) {
  const Vf& vf = view.get_vf();
  return record.pkey ? vf.pkeys.has_partition(record.pkey.partition()) : !vf.policy.pkeys.empty();
}

// Returns an upper bound on the number of ports in `records`. A port's GUIDInfoRecords are
// adjacent.
template <class Record>
size_t count_ports(const SaRecords& records) {
  if constexpr (!std::is_same_v<Record, GuidInfoRecord>) return records.size();
  size_t count = 0;
  std::optional<Lid> last_lid;
  records.for_each<GuidInfoRecord>([&](const GuidInfoRecord& record) {
    count += last_lid != record.lid;
    last_lid = record.lid;
  });
  return count;
}

template <class Record>
size_t filter_table(TenantView& view, const Mad& query, const Mad& response, Mad& table) {
  constexpr size_t kStride = (sizeof(Record) + 7) / 8 * 8;
  const SaRecords records(response);
  if (count_ports<Record>(records) > TenantView::kMaxProbedRecords)
    view.get_membership().use_tables();
  table.reserve(sizeof(SaHeader) + std::min(records.size() * kStride, response.size()));
  size_t visible_count = 0;
  records.for_each<Record>([&](Record record) {
    if (!filter_record(view, query, record)) return;
    table.resize(table.size() + kStride);
    std::memcpy(table.writable_bytes().last(kStride).data(), &record, sizeof record);
    ++visible_count;
  });
  table.view<SaHeader>().attr_offset = kStride / 8;
  return records.size() - visible_count;
}

struct Filter {
  uint16_t attribute;
  size_t (*run)(TenantView&, const Mad&, const Mad&, Mad&);
};

template <class... Records>
constexpr std::array<Filter, sizeof...(Records)> kFilterArray{
    Filter{Records::kAttribute, filter_table<Records>}...};

constexpr auto kFilters = kFilterArray<NodeRecord, PortInfoRecord, GuidInfoRecord, SmInfoRecord,
                                       McMemberRecord, ServiceRecord>;

// Swapping both ways makes a query for the host's GUID match nothing, like a query for an alias.
void swap_guid(Guid& guid, Guid virtual_guid, Guid physical_guid) {
  if (guid == virtual_guid || guid == physical_guid)
    guid = guid == virtual_guid ? physical_guid : virtual_guid;
}

}  // namespace

bool has_filter(uint16_t attribute) {
  return std::ranges::count(kFilters, attribute, &Filter::attribute) != 0;
}

void translate_query(const Port& port, const Vf& vf, Mad& query) {
  query.header().method = UMAD_SA_METHOD_GET_TABLE;
  if (query.header().attr_id == NodeRecord::kAttribute) {
    NodeInfo& node = query.view<SaMad<NodeRecord>>().record.node;
    swap_guid(node.system_guid, vf.view.system_guid, port.system_guid);
    swap_guid(node.node_guid, vf.view.node_guid, port.node_guid);
    swap_guid(node.port_guid, vf.view.guid, port.guid);
  } else if (query.header().attr_id == GuidInfoRecord::kAttribute) {
    swap_guid(query.view<SaMad<GuidInfoRecord>>().record.guids[0], vf.view.guid, port.guid);
  }
}

size_t filter_records(TenantView& view, const Mad& query, const Mad& response, Mad& table) {
  const uint16_t attribute = query.header().attr_id;
  return std::ranges::find(kFilters, attribute, &Filter::attribute)
      ->run(view, query, response, table);
}

Mad make_empty_table(const Mad& query, Status status) {
  SaHeader sa{.rmpp = {query.header()}, .comp_mask = query.view<SaHeader>().comp_mask};
  sa.rmpp.header.method = UMAD_SA_METHOD_GET_TABLE_RESP;
  sa.rmpp.header.status = static_cast<uint16_t>(status);
  return Mad(to_bytes(sa));
}

void finish_table(Mad& table, uint8_t guest_method) {
  const size_t count = SaRecords(table).size();
  Status status = table.header().get_status_code();
  if (guest_method == UMAD_SA_METHOD_GET_TABLE) {
    if (count == 0) table.view<SaHeader>().attr_offset = 0;
    if (status == Status::ok) return table.write_rmpp_header();
  } else {
    if (status == Status::ok && count != 1)
      status = count == 0 ? Status::sa_no_records : Status::sa_too_many_records;
    table.header().method = UMAD_METHOD_GET_RESP;
    table.header().status = static_cast<uint16_t>(status);
  }
  if (status != Status::ok) table.resize(sizeof(SaHeader));
  table.resize(kMadSize);
}

}  // namespace madtun
