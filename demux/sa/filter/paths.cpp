#include "demux/sa/filter/paths.hpp"

#include <tsl/robin_map.h>

#include <algorithm>

#include "demux/sa/filter/qos.hpp"
#include "demux/sa/filter/record_filters.hpp"

namespace madtun {
namespace {

using PathQuery = SaMad<PathRecord>;

// If `is_port_guid`, the DGID is known not to be an alias.
bool is_path_visible(TenantView& view, const PathQuery& query, const PathRecord& path,
                     bool is_port_guid) {
  const Pkey key = view.get_vf().pkeys.get_pkey(path.pkey.partition());
  if (!key) return false;
  if (has_multicast_destination(query)) return true;
  const Port& port = view.get_port();
  const Guid vf_guid = view.get_vf().view.guid;
  if (path.sgid.guid == vf_guid && path.dgid.guid == vf_guid && port.has_lid(path.dlid)) {
    // The port's GID also leads to the host and to the other shared VFs, which may be full members.
    const bool may_be_for_others = vf_guid == port.guid && !view.get_vf().policy.addresses.empty();
    return key.is_full() ||
           (may_be_for_others && std::ranges::contains(port.pkeys, Pkey::full(key.partition())));
  }
  // A destination in another subnet is reached through a router, which only the DLID identifies.
  const uint64_t prefix = path.dgid.prefix.value();
  const bool is_routed =
      prefix != port.subnet_prefix && prefix != kDefaultSubnetPrefix && !port.has_lid(path.dlid);
  const PortId destination{path.dlid, is_routed ? Guid() : path.dgid.guid};
  const bool has_sgid = query.has_components(PathRecord::kSgid),
             has_dgid = is_port_guid || query.has_components(PathRecord::kDgid);
  return view.is_end_visible({path.slid, path.sgid.guid}, has_sgid, key, port.has_lid(path.dlid)) &&
         view.is_end_visible(destination, has_dgid, key, port.has_lid(path.slid));
}

// The SA returns an error for an unknown GID, and for a GID that is not at the given LID. Either
// error would reveal ports that are hidden from the tenant.
bool is_no_path_status(const PathQuery& query, Status status) {
  const bool has_gid_and_lid = query.has_components(PathRecord::kSgid | PathRecord::kSlid) ||
                               query.has_components(PathRecord::kDgid | PathRecord::kDlid);
  return status == Status::sa_no_records || status == Status::sa_invalid_gid ||
         (status == Status::sa_invalid && has_gid_and_lid);
}

// Returns `query` without its destination, if that table contains the same records. With LMC > 0,
// the LID that the SA selects depends on how the destination is specified.
std::optional<SaQuery> make_prefetch_query(const Port& port, const Vf& vf, const SaQuery& query) {
  PathRecord path = query.get_path();
  const uint64_t destination = query.comp_mask & (PathRecord::kDgid | PathRecord::kDlid);
  const bool is_single =
      query.has_components(PathRecord::kPathCount) && (path.reversible_numpath & 0x7f) == 1;
  const bool is_covered = destination == PathRecord::kDgid
                              ? path.dgid == port.make_gid(path.dgid.guid) && path.dgid.guid &&
                                    (port.lmc == 0 || is_single)
                              : destination == PathRecord::kDlid && port.lmc == 0;
  if (!is_covered || !query.has_components(PathRecord::kSgid) || path.sgid != vf.get_gid())
    return std::nullopt;
  path.dgid = {};
  path.dlid = {};
  return SaQuery::make_table(query.comp_mask & ~destination, path, vf.id);
}

Gid make_ends_key(const PathRecord& path) {
  return Gid::make(path.sgid.guid.value(), path.dgid.guid);
}

// The paths that match one query. With neither member, tables show that there are none.
struct Paths {
  const SaResult* response = nullptr;
  const PathRecord* table_record = nullptr;

  Status get_status() const {
    return response != nullptr ? response->response.header().get_status_code() : Status::ok;
  }
  size_t get_bytes() const { return response != nullptr ? response->response.size() : 0; }
  size_t get_record_count() const {
    return response != nullptr ? SaRecords(response->response).size() : table_record != nullptr;
  }
  const PathRecord* get_first() const {
    if (response == nullptr || response->is_empty()) return table_record;
    return view_as<PathRecord>(SaRecords(response->response)[0]);
  }
  void for_each(const auto& visit) const {
    if (table_record != nullptr) visit(*table_record);
    if (response != nullptr) SaRecords(response->response).for_each<PathRecord>(visit);
  }
};

// One run of a guest's path query.
class PathSearch {
 public:
  PathSearch(const Context& context, DeferredQuery& deferred, PathPrefetcher& prefetcher,
             const Mad& query)
      : context_(context),
        deferred_(deferred),
        vf_(deferred.get_vf()),
        prefetcher_(prefetcher),
        query_(query),
        request_(query.view<PathQuery>()),
        lifetime_(context.policy.path_cache),
        response_(make_empty_table(query, Status::ok)) {}

  MaybePending<Mad> make_response() {
    // While this is pending, the first partition is already queried as if QoS were disabled.
    is_qos_search_ = !has_partition() && count_partitions() != 0 && has_qos() == true;
    if (is_qos_search_) {
      search_under_qos();
    } else {
      search_partitions();
    }
    if (is_unresolved()) invalidate_queries();
    if (deferred_.is_pending()) return kPending;
    finish_table(response_, query_.header().method);
    return std::move(response_);
  }

 private:
  bool is_get() const { return query_.header().method == UMAD_METHOD_GET; }
  bool needs_first_match() const { return is_get() || has_destination(request_); }
  bool has_partition() const {
    return request_.has_components(PathRecord::kPkey) || has_multicast_destination(request_);
  }
  size_t count_partitions() const {
    return has_partition() ? 1 : vf_.pkeys.get_preferred_keys().size();
  }
  bool can_prefetch() const {
    return lifetime_ > 0s && context_.sa_trust.is_hardened.has_value() &&
           !context_.sa_trust.is_restricted();
  }
  MaybePending<bool> has_qos() {
    return is_qos_enabled(deferred_, std::max(lifetime_, Membership::kLifetime));
  }
  bool has_error() const { return response_.header().status != 0; }
  // Whether there is no path yet, no error, and nothing pending.
  bool is_unresolved() const {
    return response_.size() == sizeof(SaHeader) && !has_error() && !deferred_.is_pending();
  }

  // The SA responds to a Get with its first path, which may be hidden from the tenant. So a Get is
  // sent as a GetTable, unless only one path can match or a hardened SA would ignore the GetTable.
  bool can_send_as_get() const {
    return is_get() && (request_.has_components(PathRecord::kSgid | PathRecord::kDgid) ||
                        has_multicast_destination(request_) ||
                        (context_.sa_trust.is_hardened != false && !has_destination(request_)));
  }

  // Returns the guest's query, with no P_Key added.
  SaQuery make_query() const {
    uint64_t comp_mask = request_.sa.comp_mask;
    PathRecord path = request_.record;
    if (is_get()) {
      comp_mask |= PathRecord::kPathCount;
      path.reversible_numpath = (path.reversible_numpath & 0x80) | 1;
    }
    return can_send_as_get() ? SaQuery::make_get(comp_mask, path, vf_.id)
                             : SaQuery::make_table(comp_mask, path, vf_.id);
  }

  // Under QoS, the added P_Key can select a level to which the guest's constraints do not apply.
  SaQuery make_partition_query(size_t index) const {
    SaQuery query = make_query();
    if (has_partition()) return query;
    query.comp_mask =
        (query.comp_mask | PathRecord::kPkey) & ~(is_qos_search_ ? kPathConstraints : 0);
    query.get_path().pkey = vf_.pkeys.get_preferred_keys()[index];
    return query;
  }

  // An empty result is not cached, so that a new destination is visible immediately.
  void invalidate_queries() {
    for (size_t index = 0; index < count_partitions(); ++index)
      deferred_.invalidate(make_partition_query(index));
    if (!has_partition() && count_partitions() != 0) deferred_.invalidate(make_query());
  }

  void search_partitions() {
    if (!needs_first_match()) return find_all_matches();
    for (size_t index = 0; index < count_partitions() && (index == 0 || is_unresolved()); ++index) {
      // The guest waits for each further partition in turn, which makes a table worth more.
      if (const auto paths = fetch_paths(make_partition_query(index), index == 0 ? 1 : 2))
        append_visible_paths({&*paths, 1});
      else
        return;
    }
  }

  // The first table exhausts the VF's rate limit, so the first kMaxBurstTables bypass it. A query
  // over a typical number of P_Keys then completes before the guest's timeout.
  void find_all_matches() {
    if (deferred_.can_send() && can_prefetch()) prefetcher_.update_port_count(vf_.id);
    std::vector<Paths> results;
    for (size_t index = 0; index < count_partitions(); ++index) {
      const bool as_guest =
          (index == 0 && !is_qos_search_) || index >= kMaxBurstTables || !deferred_.is_charged();
      const QueryResult result = deferred_.fetch(make_partition_query(index), lifetime_, as_guest);
      if (!result) return;
      results.push_back({*result});
      if (!is_conclusive(&(*result)->response)) break;  // The others would fail too.
    }
    append_visible_paths(results);
  }

  // The unchanged query gives each path's attributes. If the SA chose a partition in which the VF
  // cannot use the path, the queries for the VF's own partitions give the replacement.
  void search_under_qos() {
    const MaybePending<Paths> unchanged = fetch_paths(make_query(), 1);
    if (!unchanged) return;
    if (needs_first_match() || unchanged->get_record_count() == 0) {
      append_visible_paths({&*unchanged, 1});
      if (!is_unresolved() || unchanged->get_record_count() == 0) return;
    }
    search_partitions();
    if (deferred_.is_pending() || has_error()) return;
    const Mad in_partitions = std::exchange(response_, make_empty_table(query_, Status::ok));
    tsl::robin_pg_map<Gid, PathRecord, IdHash> replacements;
    SaRecords(in_partitions).for_each<PathRecord>([&](const PathRecord& path) {
      replacements.emplace(make_ends_key(path), path);
    });
    filter_paths({&*unchanged, 1}, [&](PathRecord path, bool is_visible) {
      if (is_visible) return append_path(path);
      const auto it = replacements.find(make_ends_key(path));
      if (it == replacements.end()) return;
      path.pkey = it->second.pkey;
      if (is_sl_selectable(path, it->second.get_sl())) set_path_sl(path, it->second.get_sl());
      append_path(path);
    });
  }

  // Whether `path` may have `sl`, that of its new partition. A partition's SL applies only if the
  // path's level has none, and only then does the SA accept another SL in the query.
  bool is_sl_selectable(const PathRecord& path, unsigned sl) {
    if (sl == path.get_sl() || request_.has_components(kPathSl)) return false;
    SaQuery query = make_query();
    query.comp_mask = query.comp_mask | kPathSl;
    set_path_sl(query.get_path(), sl);
    const QueryResult result = deferred_.fetch(query, lifetime_);
    const Gid& end = request_.has_components(PathRecord::kSgid) ? path.dgid : path.sgid;
    return result && (*result)->find_path({.guid = end.guid}) != nullptr;
  }

  // Returns the paths for `query` from the cache, from a table or from the SA. If it is sent, it
  // counts as `cost` towards a table.
  MaybePending<Paths> fetch_paths(const SaQuery& query, uint64_t cost) {
    if (const SaResult* const cached = deferred_.find_cached(query, lifetime_))
      return Paths{cached};
    const std::optional<SaQuery> table_query =
        can_prefetch() ? make_prefetch_query(context_.port, vf_, query) : std::nullopt;
    const QueryResult table = table_query ? find_table(*table_query) : nullptr;
    if (!table) return kPending;
    if (*table != nullptr && !deferred_.is_invalidated(query, **table)) {
      const MaybePending<const PathRecord*> path = select_path(**table);
      if (!path) return kPending;
      if (*path != nullptr) return Paths{.table_record = *path};
      const MaybePending<bool> is_absent = is_outside_partition(query, **table);
      if (is_absent != false) return is_absent.transform([](bool) { return Paths(); });
    }
    if (table_query && *table == nullptr && try_hold_burst(*table_query)) return kPending;
    const size_t request_count = deferred_.get_request_count();
    const QueryResult result = deferred_.fetch_as_guest(query, lifetime_);
    // The SA searches for a LID. That costs three units, and a table of nodes adds half a table.
    if (table_query && *table == nullptr && deferred_.get_request_count() > request_count)
      count_miss(*table_query, request_.has_components(PathRecord::kDlid) ? 2 * cost : cost);
    return result.transform([](const SaResult* response) { return Paths{response}; });
  }

  // Returns the response to `table`, or to an equivalent query; null if neither is cached.
  QueryResult find_table(const SaQuery& table) {
    QueryResult paths = deferred_.find_prefetched(table, lifetime_);
    const SaQuery general = remove_qos_components(table);
    const bool uses_general = paths == nullptr && general != table;
    if (uses_general) paths = deferred_.find_prefetched(general, lifetime_);
    if (!paths || *paths == nullptr) return paths;
    if ((*paths)->response.header().get_status_code() != Status::ok) return nullptr;
    if (uses_general && has_qos() != false)
      return has_qos().transform([](bool) -> const SaResult* { return nullptr; });
    prefetcher_.on_table_used(uses_general ? general : table);
    return paths;
  }

  // A burst of queries waits for what decides its table, or it would be sent in full meanwhile.
  bool try_hold_burst(const SaQuery& table) {
    if (deferred_.count_jobs_of_vf() < PathPrefetcher::kMinCost) return false;
    if (deferred_.is_pending() || (remove_qos_components(table) != table && !has_qos()))
      return true;
    return prefetcher_.is_measuring() && deferred_.try_suspend();
  }

  void count_miss(const SaQuery& table, uint64_t cost) {
    const SaQuery general = remove_qos_components(table);
    const bool is_due = prefetcher_.add_miss(table, cost);
    if (general == table) {
      if (is_due) prefetch_table(table);
    } else if (prefetcher_.add_miss(general, cost) || is_due) {
      const MaybePending<bool> is_exact_table_required = has_qos();
      if (is_exact_table_required == false) prefetch_table(general);
      if (is_exact_table_required == true && is_due) prefetch_table(table);
    }
  }

  // Each table delays the job's next request.
  void prefetch_table(const SaQuery& table) {
    if (deferred_.get_prefetch_count() < kMaxBurstTables && prefetcher_.try_select(table))
      deferred_.prefetch(table, lifetime_);
  }

  // Returns null if `table` has no path to the guest's destination.
  MaybePending<const PathRecord*> select_path(const SaResult& table) {
    if (request_.has_components(PathRecord::kDgid))
      return table.find_path({.guid = request_.record.dgid.guid});
    if (table.find_path({request_.record.dlid}) == nullptr) return nullptr;
    Membership membership(context_, deferred_, vf_.id);
    membership.use_tables(lifetime_);
    return membership.find_node({request_.record.dlid}).transform([&](const NodeRecord* node) {
      return node != nullptr ? table.find_path({.guid = node->node.port_guid}) : nullptr;
    });
  }

  // The destination is not in `table`, but its GUID may be newer than the table. In a search of
  // several partitions, one query with no P_Key finds its port, which each table has or lacks.
  MaybePending<bool> is_outside_partition(const SaQuery& query, const SaResult& table) {
    if (count_partitions() == 1 || !query.has_components(PathRecord::kPkey)) return false;
    const MaybePending<Paths> paths = fetch_paths(make_query(), 1);
    if (!paths) return kPending;
    const PathRecord* const path = paths->get_first();
    if (path == nullptr)
      return is_no_path_status(request_, paths->get_status()) || paths->get_status() == Status::ok;
    return path->pkey.partition() != query.get_path().pkey.partition() &&
           table.find_path({path->dlid}) == nullptr;
  }

  // The SA returns a path to each GUID at a LID, so if there is only one, it is the port GUID.
  bool has_only_port_guid(const Paths& paths) const {
    if (paths.table_record != nullptr) return true;
    if (!request_.has_components(PathRecord::kSgid | PathRecord::kDlid)) return false;
    bool is_unique = true;
    paths.for_each(
        [&](const PathRecord& path) { is_unique &= path.dgid == paths.get_first()->dgid; });
    return is_unique;
  }

  // Calls `visit` with each path, and whether it is visible.
  void filter_paths(std::span<const Paths> results, const auto& visit) {
    size_t bytes = 0, record_count = 0;
    for (const Paths& paths : results) {
      const Status status = paths.get_status();
      if (status != Status::ok && !is_no_path_status(request_, status)) {
        response_ = make_empty_table(query_, status);
        return;
      }
      bytes += paths.get_bytes();
      record_count += paths.get_record_count();
    }
    if (record_count == 0 || !deferred_.charge_filtering(bytes)) return;
    TenantView view(context_, deferred_, vf_.id);
    // One NodeRecord suffices for all aliases of a port that is specified by LID.
    const bool is_one_port = request_.has_components(PathRecord::kDlid | PathRecord::kSgid);
    const bool is_large = record_count > TenantView::kMaxProbedRecords && !is_one_port;
    const std::optional<SaQuery> probes =
        is_large ? std::nullopt : make_probe_counter_key(view, results.front());
    const bool uses_tables = is_large || (probes && prefetcher_.is_selected(*probes));
    if (uses_tables) view.get_membership().use_tables(lifetime_);
    const size_t request_count = deferred_.get_request_count();
    for (const Paths& paths : results) {
      const bool is_port_guid = has_only_port_guid(paths);
      // Membership's tables can predate a member or its alias GUID. If they hide the one
      // destination of a query, a probe decides.
      const bool can_probe =
          uses_tables && !is_large && (is_port_guid || request_.has_components(PathRecord::kDgid));
      paths.for_each([&](const PathRecord& path) {
        if (is_complete()) return;
        bool is_visible = is_path_visible(view, request_, path, is_port_guid);
        if (!is_visible && can_probe && !deferred_.is_pending()) {
          TenantView probing_view(context_, deferred_, vf_.id);
          is_visible = is_path_visible(probing_view, request_, path, is_port_guid);
        }
        visit(path, is_visible);
      });
    }
    if (probes && !uses_tables && deferred_.get_request_count() > request_count &&
        prefetcher_.add_miss(*probes, 1))
      prefetcher_.try_select(*probes);
  }

  // If `paths` needs a probe for a full member, returns the key under which the prefetcher counts
  // such probes. They are replaced by Membership's tables regardless of the paths' own table.
  std::optional<SaQuery> make_probe_counter_key(const TenantView& view, const Paths& paths) const {
    const PathRecord* const path = paths.get_first();
    const Pkey key = path != nullptr ? vf_.pkeys.get_pkey(path->pkey.partition()) : Pkey();
    if (!key || view.is_port_equivalent(key) || !can_prefetch()) return std::nullopt;
    return SaQuery::make_table(PathRecord::kPkey, PathRecord{.pkey = key}, vf_.id);
  }

  // For each pair of ends, only the paths in the first partition that has any are appended.
  void append_visible_paths(std::span<const Paths> results) {
    tsl::robin_pg_map<Gid, Partition, IdHash> first_partitions;
    const auto is_in_first_partition = [&](const PathRecord& path) {
      return first_partitions.emplace(make_ends_key(path), path.pkey.partition()).first->second ==
             path.pkey.partition();
    };
    filter_paths(results, [&](const PathRecord& path, bool is_visible) {
      if (is_visible && (results.size() == 1 || is_in_first_partition(path))) append_path(path);
    });
  }

  bool is_complete() const { return is_get() && response_.size() > sizeof(SaHeader); }

  // For a query with no P_Key, the SA returns the physical port's key.
  void append_path(PathRecord path) {
    if (!has_partition()) path.pkey = vf_.pkeys.get_pkey(path.pkey.partition());
    response_.view<SaHeader>().attr_offset = sizeof(PathRecord) / 8;
    response_.append(to_bytes(path));
  }

  static constexpr size_t kMaxBurstTables = 8;

  const Context& context_;
  DeferredQuery& deferred_;
  const Vf& vf_;
  PathPrefetcher& prefetcher_;
  const Mad& query_;
  const PathQuery& request_;
  Duration lifetime_;
  Mad response_;
  bool is_qos_search_ = false;
};

}  // namespace

Mad add_vf_gids(const Port& port, const Vf& vf, Mad query) {
  auto& request = query.view<PathQuery>();
  if (has_multicast_destination(request) && !request.has_components(PathRecord::kSlid))
    return query;
  if (!request.has_components(PathRecord::kSgid) &&
      (!request.has_components(PathRecord::kSlid) || port.has_lid(request.record.slid))) {
    request.record.sgid = vf.get_gid();
    request.sa.comp_mask = request.sa.comp_mask | PathRecord::kSgid;
  }
  if (!request.has_components(PathRecord::kDgid) && request.has_components(PathRecord::kDlid) &&
      port.has_lid(request.record.dlid)) {
    request.record.dgid = vf.get_gid();
    request.sa.comp_mask = request.sa.comp_mask | PathRecord::kDgid;
  }
  return query;
}

MaybePending<Mad> find_paths(const Context& context, DeferredQuery& deferred,
                             PathPrefetcher& prefetcher, const Mad& query) {
  return PathSearch(context, deferred, prefetcher, query).make_response();
}

}  // namespace madtun
