#include "demux/sa/filter/membership.hpp"

#include "demux/sa/filter/qos.hpp"

namespace madtun {
namespace {

constexpr uint64_t kInPartition = PathRecord::kPkey | PathRecord::kPathCount;
// OpenSM applies this component to switches only, so port 0 selects every end port.
constexpr uint64_t kPkeyTablePort = get_component_bit(2);

// The NumbPath that returns a path to every LID of a port.
uint8_t get_paths_per_port(const Port& port) {
  return static_cast<uint8_t>(std::min(1 << port.lmc, 127));
}

MaybePending<bool> has_port(const QueryResult& paths, PortId port) {
  if (!paths) return kPending;
  return (*paths)->find_path(port) != nullptr;
}

// Returns the record of a Get, or null if it matched none.
const PathRecord* get_probed_path(const SaResult* result) {
  return result->is_empty() ? nullptr : &result->response.view<SaMad<PathRecord>>().record;
}

// Whether `paths_to_local`, which may be null, has a path from `port` in `partition`.
bool has_path_in_partition(const SaResult* paths_to_local, PortId port, Partition partition) {
  const PathRecord* const path =
      paths_to_local != nullptr ? paths_to_local->find_path(port) : nullptr;
  return path != nullptr && path->pkey.partition() == partition;
}

// Visits one path to each destination LID, which excludes the other GUIDs of its port.
void for_each_lid(const SaResult& paths, const auto& visit) {
  SaRecords(paths.response).for_each<PathRecord>([&](const PathRecord& path) {
    const PathRecord* const first = paths.find_path({path.dlid});
    if (first != nullptr && first->dgid == path.dgid) visit(path);
  });
}

}  // namespace

// Uses the GID where possible: the SA looks up a GID directly, but searches for a LID.
SaQuery Membership::make_probe(PortId from, PortId to, Partition partition, VfId owner) const {
  const uint64_t comp_mask = (from.guid ? PathRecord::kSgid : PathRecord::kSlid) |
                             (to.guid ? PathRecord::kDgid : PathRecord::kDlid) |
                             (partition ? kInPartition : PathRecord::kPathCount);
  SaQuery query = SaQuery::make_get(comp_mask, PathRecord(), owner);
  PathRecord& path = query.get_path();
  path.sgid = from.guid ? context_.port.make_gid(from.guid) : Gid();
  path.dgid = to.guid ? context_.port.make_gid(to.guid) : Gid();
  path.slid = from.guid ? Lid() : from.lid;
  path.dlid = to.guid ? Lid() : to.lid;
  path.reversible_numpath = 1;
  path.pkey = partition ? Pkey::full(partition) : Pkey();
  return query;
}

MaybePending<bool> Membership::has_path(const SaQuery& query, Freshness freshness) {
  return deferred_.fetch(query, freshness).transform(std::not_fn(&SaResult::is_empty));
}

MaybePending<bool> Membership::has_qos() {
  if (!has_qos_) has_qos_ = is_qos_enabled(deferred_, extend_lifetime(kLifetime));
  return has_qos_;
}

// Requires the SA's key.
MaybePending<bool> Membership::has_pkey(PortId port, Pkey pkey) {
  if (!port.lid) {
    const auto node = find_node(port);
    if (!node || *node == nullptr) return node.transform([](auto*) { return false; });
    port.lid = (*node)->lid;
  }
  if (uses_tables() && !pkey_tables_)
    pkey_tables_ = fetch_table(kPkeyTablePort, PkeyTableRecord(), max_age_);
  const QueryResult tables = uses_tables()
                                 ? pkey_tables_
                                 : fetch_table(PkeyTableRecord::kLid | kPkeyTablePort,
                                               PkeyTableRecord{port.lid}, kLifetime, owner_);
  if (!tables) return kPending;
  return (*tables)->has_pkey(port.lid, context_.port.lmc, pkey);
}

Membership::Tables& Membership::get_tables(Partition partition) {
  const auto it = std::ranges::find(tables_, partition, &Tables::partition);
  return it != tables_.end() ? *it : tables_.emplace_back(Tables{partition});
}

// The query has no P_Key component, so the SA logs no error for it.
QueryResult Membership::fetch_paths_to(const Gid& destination, Duration max_age) {
  const PathRecord from_all{.dgid = destination,
                            .reversible_numpath = get_paths_per_port(context_.port)};
  return fetch_table(PathRecord::kDgid | PathRecord::kPathCount, from_all,
                     {max_age, extend_lifetime(kFullMembersLifetime)});
}

Membership::MemberList Membership::fetch_list(const Gid& source, Partition partition,
                                              Duration max_age) {
  const PathRecord to_all{.sgid = source,
                          .reversible_numpath = get_paths_per_port(context_.port),
                          .pkey = Pkey::full(partition)};
  MemberList list{SaQuery::make_table(kInPartition | PathRecord::kSgid, to_all),
                  extend_lifetime(max_age)};
  list.paths = deferred_.find_cached(list.query, list.max_age);
  if (*list.paths != nullptr) return list;
  list.paths = deferred_.fetch(list.query, extend_lifetime(kListLifetime));
  list.is_current = !list.paths;
  return list;
}

// Chooses how the ports of an outdated list are verified: by a probe each, or first by the paths to
// the local port. The list is refreshed instead if that logs fewer errors than it saves probes.
void Membership::prepare_verification(MemberList& list) {
  if (list.is_current) return;
  const PathRecord& query = list.query.get_path();
  const auto count_unverified = [&] {
    size_t lid_count = 0;
    for_each_lid(**list.paths, [&](const PathRecord& path) {
      lid_count += !has_path_in_partition(list.paths_to_local, {path.dlid}, query.pkey.partition());
    });
    return lid_count >> context_.port.lmc;
  };
  const size_t node_count = deferred_.get_cost_model().get_node_count();
  const size_t member_count = count_unverified();
  if (member_count >= node_count) return refresh_list(list);
  const size_t table_cost = node_count / SaCostModel::kGuidsPerUnit;
  if (member_count > table_cost && query.sgid.guid == context_.port.guid) {
    const QueryResult paths_to_local = fetch_paths_to(query.sgid, list.max_age);
    if (!paths_to_local) {
      list.paths = kPending;
      return;
    }
    list.paths_to_local = *paths_to_local;
  }
  if (count_unverified() > std::max(table_cost, node_count - member_count)) refresh_list(list);
}

void Membership::refresh_list(MemberList& list) {
  list.paths = deferred_.fetch(list.query, {list.max_age, extend_lifetime(kListLifetime)});
  list.is_current = true;
}

MaybePending<bool> Membership::is_listed(MemberList& list, PortId port) {
  const MaybePending<bool> was_listed = has_port(list.paths, port);
  if (was_listed != true || list.is_current) return was_listed;
  const PathRecord& query = list.query.get_path();
  const Partition partition = query.pkey.partition();
  if (has_path_in_partition(list.paths_to_local, port, partition)) return true;
  // The source of method 1 may have become a full member, so its own paths would verify nothing.
  const PortId source =
      query.sgid.guid == context_.port.guid ? PortId{.guid = query.sgid.guid} : port;
  const auto is_verified = has_path(make_probe(source, port, partition, VfId::none), list.max_age);
  if (is_verified != false) return is_verified;
  refresh_list(list);  // The partition has changed, and may also have new members.
  return has_port(list.paths, port);
}

MaybePending<bool> Membership::is_reachable(PortId port, Partition partition) {
  const Port& local_port = context_.port;
  if (context_.sa_trust.has_key()) {
    const auto is_full = has_pkey(port, Pkey::full(partition));
    if (is_full != false || !context_.tables.get_pkey(partition).is_full()) return is_full;
    return has_pkey(port, Pkey::limited(partition));
  }
  if (!uses_tables())
    return has_path(make_probe({.guid = local_port.guid}, port, partition, owner_), kLifetime);
  std::optional<MemberList>& members = get_tables(partition).members;
  if (!members) {
    members = fetch_list(local_port.make_gid(local_port.guid), partition, kLifetime);
    prepare_verification(*members);
  }
  return is_listed(*members, port);
}

// A member with a path to itself also has the full P_Key, so it reaches limited members too.
void Membership::try_limited_member(Tables& tables, const Gid& member) {
  if (std::exchange(tables.has_tried_limited_member, true) || has_qos() == true) return;
  MemberList list{};
  if (has_qos()) list = fetch_list(member, tables.partition, kFullMembersLifetime);
  prepare_verification(list);
  // The local port is a full member, so an empty table means that `member` has left.
  if (!list.paths ||
      (!(*list.paths)->is_empty() && has_port(list.paths, {.guid = member.guid}) == false))
    tables.full_members = list;
}

// The SM's port is usually only in the default partition, which is then the first that any port
// shares with it. For any other partition, the local port is the only known member.
QueryResult Membership::fetch_source_keys(Tables& tables) {
  const Port& port = context_.port;
  const Partition partition = tables.partition;
  const Duration lifetime = extend_lifetime(kFullMembersLifetime);
  Gid destination = port.make_gid(port.guid);
  if (partition == kDefaultPartition) {
    const SaQuery to_sm = make_probe({.guid = port.guid}, {port.sm_lid}, partition, VfId::none);
    const auto path = deferred_.fetch(to_sm, lifetime).transform(get_probed_path);
    if (!path) return kPending;
    if (*path != nullptr) destination = (*path)->dgid;
  }
  const QueryResult result = fetch_paths_to(destination, lifetime);
  if (!result) return kPending;
  const SaResult& keys = **result;
  // With both P_Keys, the local port can be reported as limited.
  const PathRecord* const limited = keys.find_path_by_pkey(Pkey::limited(partition));
  if (limited != nullptr && !port.has_lid(limited->slid)) try_limited_member(tables, limited->sgid);
  if (tables.full_members || keys.find_path_by_pkey(Pkey::full(partition)) == nullptr)
    return result;

  // Probe two pseudo-random sources, which stay the same while the table is cached.
  const SaRecords paths(keys.response);
  const auto seed = static_cast<uint64_t>(keys.request_time.time_since_epoch().count());
  const size_t start = ScatterHash()(seed);
  bool is_complete = true;
  tables.are_source_keys_valid = true;
  for (size_t position : {start % paths.size(), (start + paths.size() / 2) % paths.size()}) {
    const auto get_record = [&] { return view_as<PathRecord>(paths[position % paths.size()]); };
    while (get_record()->pkey != Pkey::full(partition)) ++position;
    const PortId source{.guid = get_record()->sgid.guid};
    const auto is_full = has_path(make_probe(source, source, partition, VfId::none), lifetime);
    is_complete &= is_full.has_value();
    tables.are_source_keys_valid &= is_full == true;
  }
  return is_complete ? result : kPending;
}

MaybePending<bool> Membership::probe_member(Tables& tables, PortId port) {
  if (!has_qos()) return kPending;
  if (!port.guid) {
    const auto node = find_node(port);
    if (!node || *node == nullptr) return node.transform([](auto*) { return false; });
    port.guid = (*node)->node.port_guid;
  }
  const SaQuery to_itself = make_probe(port, port, tables.partition, VfId::none);
  Freshness freshness = kMemberProbeLifetime;
  // Under QoS this replaces method 1, so a full member is verified as often as it would be there.
  const SaResult* const previous = deferred_.find_cached(to_itself, freshness.max_age);
  if (*has_qos() && previous != nullptr && !previous->is_empty())
    freshness.max_age = extend_lifetime(kFullMembersLifetime);
  if (deferred_.find_cached(to_itself, freshness.max_age) == nullptr &&
      (deferred_.get_pending_count() >= kMaxConcurrentProbes || !deferred_.acquire_permit()))
    return kPending;
  const auto is_full = has_path(to_itself, freshness);
  if (is_full != false) return is_full;
  try_limited_member(tables, context_.port.make_gid(port.guid));
  return is_full_without_loopback(port, tables.partition);
}

MaybePending<bool> Membership::check_full_member(PortId port, Partition partition, bool is_member) {
  if (context_.sa_trust.has_key()) return has_pkey(port, Pkey::full(partition));
  if (!uses_tables()) {
    const auto is_full = has_path(make_probe(port, port, partition, owner_), kLifetime);
    return is_full != false ? is_full : is_full_without_loopback(port, partition);
  }
  // If the local port is a limited member, it reaches exactly the full members.
  if (!context_.tables.get_pkey(partition).is_full()) return is_reachable(port, partition);
  Tables& tables = get_tables(partition);
  if (!tables.source_keys) tables.source_keys = fetch_source_keys(tables);
  if (tables.full_members) return is_listed(*tables.full_members, port);
  const QueryResult source_keys = *tables.source_keys;
  if (!source_keys) return kPending;
  const PathRecord* const from_port = (*source_keys)->find_path(port);
  if (tables.are_source_keys_valid && from_port != nullptr &&
      from_port->pkey == Pkey::full(partition))
    return true;
  const MaybePending<bool> is_candidate = is_member ? true : is_reachable(port, partition);
  return is_candidate == true ? probe_member(tables, port) : is_candidate;
}

MaybePending<bool> Membership::is_full_member(PortId port, Partition partition) {
  return check_full_member(port, partition, false);
}

MaybePending<bool> Membership::has_full_pkey(PortId port, Partition partition) {
  return check_full_member(port, partition, true);
}

// Returns the path from `port` to itself with no P_Key component, unless its QoS level may restrict
// the partition. Only such a level makes OpenSM return a P_Key without the membership bit there.
MaybePending<const PathRecord*> Membership::find_unrestricted_loopback(PortId port,
                                                                       Freshness freshness) {
  return deferred_.fetch(make_probe(port, port, {}, get_probe_owner()), freshness)
      .transform(get_probed_path)
      .transform(
          [](auto* path) { return path != nullptr && path->pkey.is_full() ? path : nullptr; });
}

// Whether `port` lacks a path to itself for a reason other than its QoS level. A rule for the P_Key
// could select another level than that of the unrestricted path. A query for raw traffic matches
// the same rules but skips the partition check, so it shows the attributes of that level. A path to
// the local port excludes a rule that matches all of the port's paths.
MaybePending<bool> Membership::is_limited_under_qos(PortId port, Partition partition,
                                                    Freshness freshness) {
  SaQuery probe = make_probe(port, port, partition, get_probe_owner());
  const auto is_full = has_path(probe, freshness);
  if (is_full != false) return is_full.transform(std::logical_not());
  const auto unrestricted = find_unrestricted_loopback(port, freshness);
  probe.comp_mask = probe.comp_mask | kPathRawTraffic;
  probe.get_path().flowlabel_hoplimit = 1U << 31;
  const auto raw = deferred_.fetch(probe, freshness).transform(get_probed_path);
  const auto reaches_local = has_path(
      make_probe(port, {.guid = context_.port.guid}, partition, get_probe_owner()), freshness);
  if (!unrestricted || !raw || !reaches_local) return kPending;
  const auto get_attributes = [](const PathRecord* path) {
    return std::tuple(path->get_sl(), path->mtu, path->rate);
  };
  return *reaches_local && *unrestricted != nullptr && *raw != nullptr &&
         get_attributes(*unrestricted) == get_attributes(*raw);
}

// Searches the first kMaxConcurrentProbes members. Only the one that is found has to be current.
MaybePending<Guid> Membership::find_limited_member(Partition partition) {
  const Port& port = context_.port;
  const QueryResult members = fetch_list(port.make_gid(port.guid), partition, kListLifetime).paths;
  if (!members) return kPending;
  std::vector<PortId> candidates;
  for_each_lid(**members, [&](const PathRecord& path) {
    if (candidates.size() < kMaxConcurrentProbes && !port.has_lid(path.dlid))
      candidates.push_back({.guid = path.dgid.guid});
  });
  MaybePending<Guid> result = Guid();
  for (const PortId candidate : candidates) {
    auto is_limited = is_limited_under_qos(candidate, partition, kMemberProbeLifetime);
    if (is_limited == true)
      is_limited =
          is_limited_under_qos(candidate, partition, {get_probe_age(), kMemberProbeLifetime});
    if (is_limited == true) return candidate.guid;
    if (!is_limited) result = kPending;
  }
  return result;
}

// For a port that has no path to itself in `partition`. If a QoS level may have denied that path, a
// path between the port and a limited member still proves that it is a full member.
MaybePending<bool> Membership::is_full_without_loopback(PortId port, Partition partition) {
  if (has_qos() != true) return has_qos();
  if (context_.sa_trust.is_restricted()) return false;
  const auto get_limited_member = [&] {
    std::optional<MaybePending<Guid>>& member = get_tables(partition).limited_member;
    if (!member) member = find_limited_member(partition);
    return *member;
  };
  // For many ports, the search is cheaper than a request for each.
  if (uses_tables() && !get_limited_member().value_or(Guid()))
    return get_limited_member().transform([](Guid) { return false; });
  const auto unrestricted =
      find_unrestricted_loopback(port, uses_tables() ? kMemberProbeLifetime : kLifetime);
  if (!unrestricted) return kPending;
  if (*unrestricted != nullptr) return false;
  const MaybePending<Guid> member = get_limited_member();
  if (!member) return kPending;
  if (!*member) return false;
  for (const auto& [from, to] :
       {std::pair{PortId{.guid = *member}, port}, {port, {.guid = *member}}}) {
    const SaQuery probe = make_probe(from, to, partition, get_probe_owner());
    auto is_full = has_path(probe, uses_tables() ? kMemberProbeLifetime : kLifetime);
    if (is_full == true) is_full = has_path(probe, {get_probe_age(), kMemberProbeLifetime});
    if (is_full != false) return is_full;
  }
  return false;
}

// The SA returns a path to each GUID at a LID, without marking the port GUID. If there is exactly
// one path, its GUID is the port GUID.
bool Membership::is_only_guid_of_port(PortId port) {
  const Gid local_gid = context_.port.make_gid(context_.port.guid);
  constexpr uint64_t kFromLocal = PathRecord::kSgid | PathRecord::kPathCount;
  PathRecord to_lid{.sgid = local_gid, .dlid = port.lid, .reversible_numpath = 1};
  if (!port.lid) {
    SaQuery to_gid = SaQuery::make_get(kFromLocal | PathRecord::kDgid, to_lid, owner_);
    to_gid.get_path().dgid = context_.port.make_gid(port.guid);
    const QueryResult path = deferred_.fetch(to_gid, kLifetime);
    if (!path || (*path)->is_empty()) return false;
    to_lid.dlid = (*path)->response.view<SaMad<PathRecord>>().record.dlid;
  }
  const QueryResult paths = fetch_table(kFromLocal | PathRecord::kDlid, to_lid, kLifetime, owner_);
  return has_port(paths, {.guid = port.guid}) == true && SaRecords((*paths)->response).size() == 1;
}

bool Membership::is_port_guid(PortId port) {
  if (!port.guid) return false;
  if (context_.sa_trust.is_restricted()) return is_only_guid_of_port(port);
  return find_node(port).value_or(nullptr) != nullptr;
}

QueryResult Membership::fetch_nodes(PortId port) {
  if (uses_tables()) return nodes_ ? nodes_ : (nodes_ = fetch_table(0, NodeRecord(), max_age_));
  const NodeRecord node{.lid = port.lid, .node = {.port_guid = port.lid ? Guid() : port.guid}};
  return fetch_table(port.lid ? NodeRecord::kLid : NodeRecord::kPortGuid, node, kLifetime, owner_);
}

MaybePending<const NodeRecord*> Membership::find_node(PortId port) {
  return fetch_nodes(port).transform([&](auto* nodes) { return nodes->find_node(port); });
}

MaybePending<const LinkRecord*> Membership::find_link(Lid lid, uint8_t port_number) {
  const QueryResult links =
      uses_tables() ? fetch_table(0, LinkRecord(), kLifetime)
                    : fetch_table(LinkRecord::kFromLid, LinkRecord{lid}, kLifetime, owner_);
  return links.transform([&](auto* table) { return table->find_link(lid, port_number); });
}

}  // namespace madtun
