#include "demux/sa/client/query.hpp"

namespace madtun {
namespace {

// The keys of Index::by_key. Only a plain LID is below 2^16.
constexpr uint64_t make_index_key(Pkey pkey) { return uint64_t{1} << 16 | pkey.value(); }
constexpr uint64_t make_index_key(Lid lid, uint16_t detail, bool is_on_port_0 = false) {
  return (is_on_port_0 ? uint64_t{3} : uint64_t{1}) << 32 | uint64_t{lid.value()} << 16 | detail;
}

}  // namespace

template <class Record>
const Record* SaResult::find_record(PortId port, uint64_t key) const {
  const SaRecords records(response);
  if (!index_) {
    index_.emplace();
    for (uint32_t position = 0; position < records.size(); ++position) {
      if (const auto* record = view_as<Record>(records[position])) index_record(*record, position);
    }
  }
  const Positions& positions = port.guid ? index_->by_guid : index_->by_key;
  const auto entry = positions.find(port.guid ? port.guid.value() : key);
  return entry == positions.end() ? nullptr : view_as<Record>(records[entry->second]);
}

void SaResult::index_record(const PathRecord& path, uint32_t position) const {
  index_->by_guid.emplace((has_fixed_source_ ? path.dgid : path.sgid).guid.value(), position);
  index_->by_key.emplace((has_fixed_source_ ? path.dlid : path.slid).value(), position);
  index_->by_key.emplace(make_index_key(path.pkey), position);
}

void SaResult::index_record(const NodeRecord& node, uint32_t position) const {
  index_->by_guid.emplace(node.node.port_guid.value(), position);
  index_->by_key.emplace(node.lid.value(), position);
}

void SaResult::index_record(const LinkRecord& link, uint32_t position) const {
  index_->by_key.emplace(make_index_key(link.from_lid, link.from_port), position);
}

// Only a switch has a port 0. Its other ports have the P_Keys of their link peers.
void SaResult::index_record(const PkeyTableRecord& table, uint32_t position) const {
  if (table.port_num == 0) index_->by_key.emplace(table.lid.value(), position);
  for (const Pkey pkey : table.pkeys) {
    const uint64_t key = make_index_key(table.lid, pkey.value(), table.port_num == 0);
    if (pkey) index_->by_key.emplace(key, position);
  }
}

const PathRecord* SaResult::find_path(PortId port) const {
  return find_record<PathRecord>(port, port.lid.value());
}

const PathRecord* SaResult::find_path_by_pkey(Pkey pkey) const {
  return find_record<PathRecord>({}, make_index_key(pkey));
}

const NodeRecord* SaResult::find_node(PortId port) const {
  return find_record<NodeRecord>(port, port.lid.value());
}

const LinkRecord* SaResult::find_link(Lid lid, uint8_t port_number) const {
  return find_record<LinkRecord>({}, make_index_key(lid, port_number));
}

// A record has its port's base LID. A switch can have a single LID regardless of `lmc`.
bool SaResult::has_pkey(Lid lid, uint8_t lmc, Pkey pkey) const {
  const auto is_switch = [&] { return find_record<PkeyTableRecord>({}, lid.value()) != nullptr; };
  if (!is_switch()) lid = Lid(static_cast<uint16_t>(lid.value() >> lmc << lmc));
  return find_record<PkeyTableRecord>({}, make_index_key(lid, pkey.value(), is_switch())) !=
         nullptr;
}

}  // namespace madtun
