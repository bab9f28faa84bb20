#include "demux/sa/filter/partition_gets.hpp"

#include "demux/sa/filter/record_filters.hpp"

namespace madtun {
namespace {

// A full P_Key matches the partition's groups of either membership type. A service record matches
// only its exact P_Key, and one with P_Key 0 is public.
template <class Record>
std::vector<SaQuery> make_partition_gets(const Vf& vf, const Mad& query) {
  constexpr bool kIsService = std::is_same_v<Record, ServiceRecord>;
  SaMad<Record> request = query.view<SaMad<Record>>();
  const SaQuery unchanged = SaQuery::make_get(request.sa.comp_mask, request.record, vf.id);
  if (request.has_components(Record::kPkey)) {
    if (vf.pkeys.has_partition(request.record.pkey.partition())) return {unchanged};
    return {};
  }
  if (!kIsService && request.has_components(McMemberRecord::kMgid)) return {unchanged};  // Unique.

  std::vector<SaQuery> gets;
  const auto add_get = [&](Pkey pkey) {
    request.record.pkey = pkey;
    gets.push_back(SaQuery::make_get(request.sa.comp_mask | Record::kPkey, request.record, vf.id));
  };
  std::vector<Pkey> keys = vf.pkeys.get_preferred_keys();
  if (kIsService) keys.emplace_back();
  for (const Pkey key : keys) {
    add_get(Pkey::full(key.partition()));
    if (kIsService) add_get(Pkey::limited(key.partition()));
  }
  return gets;
}

}  // namespace

MaybePending<Mad> query_each_partition(const Context& context, DeferredQuery& deferred,
                                       const Mad& query) {
  const Vf& vf = deferred.get_vf();
  TenantView view(context, deferred, vf.id);
  Mad response = make_empty_table(query, Status::ok);
  for (const SaQuery& get : query.header().attr_id == ServiceRecord::kAttribute
                                ? make_partition_gets<ServiceRecord>(vf, query)
                                : make_partition_gets<McMemberRecord>(vf, query)) {
    const QueryResult result = deferred.fetch_as_guest(get, 0s);
    if (!result) return kPending;
    if (!is_conclusive(&(*result)->response)) {
      response = make_empty_table(query, (*result)->response.header().get_status_code());
      break;
    }
    filter_records(view, query, (*result)->response, response);
  }
  if (deferred.is_pending()) return kPending;
  finish_table(response, UMAD_METHOD_GET);
  return response;
}

}  // namespace madtun
