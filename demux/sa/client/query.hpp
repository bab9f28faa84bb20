// An SA query sent by the service, and its response.
#pragma once

#include <tsl/robin_map.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <unordered_map>

#include "demux/vf/vf.hpp"
#include "mad/sa_records.hpp"

namespace madtun {

// Whether `response` lists the matching records, of which there may be none.
inline bool is_conclusive(const Mad* response) {
  return response != nullptr && (response->header().get_status_code() == Status::ok ||
                                 response->header().get_status_code() == Status::sa_no_records);
}

// ServiceRecord is the largest record that is queried.
struct SaQuery {
  uint8_t method;
  uint8_t attr_offset;
  Be16 attr_id;
  Be64 comp_mask;
  // The VF whose guest chose the query. It is part of the cache key, so no other VF receives the
  // response or can detect that it is cached. VfId::none for a query that all VFs share.
  VfId owner{};
  Octets<sizeof(ServiceRecord)> record{};

  template <WireFormat Record>
  static SaQuery make_table(uint64_t comp_mask, const Record& record, VfId owner = VfId::none) {
    static_assert(sizeof record <= sizeof(SaQuery::record));
    SaQuery query{UMAD_SA_METHOD_GET_TABLE, (sizeof record + 7) / 8, Record::kAttribute, comp_mask,
                  owner};
    std::memcpy(query.record.data(), &record, sizeof record);
    return query;
  }
  // For a query that matches at most one record. A Get needs no RMPP, which halves the packet
  // count.
  template <WireFormat Record>
  static SaQuery make_get(uint64_t comp_mask, const Record& record, VfId owner = VfId::none) {
    SaQuery query = make_table(comp_mask, record, owner);
    query.method = UMAD_METHOD_GET;
    return query;
  }

  const PathRecord& get_path() const { return *view_as<PathRecord>(record); }
  PathRecord& get_path() { return *reinterpret_cast<PathRecord*>(record.data()); }
  bool has_components(uint64_t components) const { return (comp_mask & components) == components; }
  Mad to_mad() const {
    Mad mad = Mad::make_request(UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, method, attr_id);
    mad.view<SaMad<decltype(record)>>() = {{{mad.header()}, 0, attr_offset, 0, comp_mask}, record};
    return mad;
  }
  bool operator==(const SaQuery& other) const {
    return std::memcmp(this, &other, sizeof other) == 0;
  }
};
static_assert(std::has_unique_object_representations_v<SaQuery>);

// Guests control most bytes of a query, so a secret is added to each word before the words are
// multiplied in pairs. A collision cannot be constructed without the secrets.
struct SaQueryHash {
  using Words = std::array<uint64_t, sizeof(SaQuery) / 8>;
  const Words* secrets;

  size_t operator()(const SaQuery& query) const noexcept {
    const auto words = std::bit_cast<Words>(query);
    const size_t word_count =
        offsetof(SaQuery, record) / 8 + query.attr_offset;  // The remainder is zero.
    __uint128_t sum = 0;
    for (size_t index = 0; index < word_count; index += 2) {
      sum += __uint128_t{words[index] + (*secrets)[index]} *
             (words[index + 1] + (*secrets)[index + 1]);
    }
    return static_cast<size_t>(sum ^ sum >> 64);
  }
};

template <class Value>
using BySaQuery = std::unordered_map<SaQuery, Value, SaQueryHash>;

// A fabric port, identified by LID, GUID or both; zero is unset. The GUID takes precedence, since a
// LID can be reassigned.
struct PortId {
  Lid lid;
  // Unaligned, it would span two argument registers, and cause a store-forwarding stall.
  alignas(8) Guid guid;
};

// An SA response with indexed lookups. Each lookup applies to one record type, and returns null or
// false if no record matches.
class SaResult {
 public:
  SaResult(const SaQuery& query, const Mad& sa_response, Time send_time, Time now,
           MemoryLease lease)
      : response(sa_response),
        request_time(send_time),
        receive_time(now),
        has_fixed_source_(query.has_components(PathRecord::kSgid)),
        lease_(std::move(lease)) {}

  // Includes the index, which is about as large as the records.
  static size_t estimate_bytes(const Mad& response) {
    return sizeof(SaResult) + 384 + 2 * response.get_heap_size();
  }

  bool is_empty() const { return SaRecords(response).size() == 0; }

  // For a table of paths from one port, or to one port: the first whose other end is `port`.
  const PathRecord* find_path(PortId port) const;
  const PathRecord* find_path_by_pkey(Pkey pkey) const;
  const NodeRecord* find_node(PortId port) const;
  const LinkRecord* find_link(Lid lid, uint8_t port_number) const;
  // For P_KeyTableRecords: whether the end port that owns `lid` has `pkey`.
  bool has_pkey(Lid lid, uint8_t lmc, Pkey pkey) const;

  const Mad response;
  const Time request_time;
  // Its age is measured from here, since the SA computes a response after the request's queueing.
  const Time receive_time;

 private:
  using Positions = tsl::robin_pg_map<uint64_t, uint32_t>;
  struct Index {
    Positions by_guid;
    Positions by_key;  // By LID, or by make_index_key().
  };

  template <class Record>
  const Record* find_record(PortId port, uint64_t key) const;
  void index_record(const PathRecord& path, uint32_t position) const;
  void index_record(const NodeRecord& node, uint32_t position) const;
  void index_record(const LinkRecord& link, uint32_t position) const;
  void index_record(const PkeyTableRecord& table, uint32_t position) const;

  bool has_fixed_source_;
  MemoryLease lease_;
  mutable std::optional<Index> index_;  // Built by the first lookup.
};
using SharedResult = std::shared_ptr<const SaResult>;

}  // namespace madtun
