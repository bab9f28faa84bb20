// Determines which fabric ports are members of a partition, and which are full members.
//
// With the SA's key, the ports' P_Key tables give both. Otherwise path queries reveal them. A path
// from the local port to X in partition P shows that X is a member, and a path from X to itself
// exists only if X is a full member. Such a probe is cheap, so a few ports are checked by probes.
//
// Many ports are checked against tables, which all VFs share. The members are the destinations of
// the paths from the local port. The full members come from the first applicable method:
//
//  1. The paths from a limited member to all ports, which reach exactly the full members.
//  2. The paths from all ports to one, with no P_Key component. OpenSM then returns each source's
//     own P_Key, with its membership bit, for the first partition that both ends share. That
//     identifies full members, or a limited member for method 1. The specification does not
//     guarantee this, so two of the ports that are reported as full are probed.
//  3. A probe for each member, under the VF's rate limit and cached for kMemberProbeLifetime. At
//     the first limited member, method 1 takes over.
//
// For a table of one partition, OpenSM logs an error for each port that is not in it. So such a
// list is kept for kListLifetime, and once it is outdated each listed port is verified by a query
// that logs nothing. A new member appears late, but a former one does not disappear late.
//
// A QoS policy can deny a path between members (see qos.hpp), and a missing path then proves
// nothing. Method 1 is not used under a policy, since its source could be a full member.
//
// A hardened SA returns tables only with its key. Without the key, every port is probed.
#pragma once

#include "demux/sa/filter/deferred_query.hpp"

namespace madtun {

class Membership {
 public:
  // Cache lifetimes. Full membership changes rarely, and is expensive to determine.
  static constexpr Duration kLifetime = 5s, kFullMembersLifetime = 30s, kMemberProbeLifetime = 5min;
  static constexpr Duration kListLifetime = 4min;
  static constexpr size_t kMaxConcurrentProbes = 16;

  // Single-port queries are cached for `owner` only; VfId::none shares them among all VFs.
  Membership(const Context& context, DeferredQuery& deferred, VfId owner)
      : context_(context), deferred_(deferred), owner_(owner) {}

  // Makes later calls use tables, which may be cached for up to `max_age`.
  void use_tables(Duration max_age = {}) { max_age_ = std::max(max_age, kLifetime); }

  // Whether the local port can communicate with `port` in `partition`.
  MaybePending<bool> is_reachable(PortId port, Partition partition);
  MaybePending<bool> is_full_member(PortId port, Partition partition);
  // is_full_member() for a port that is known to be a member, such as the end of a path.
  MaybePending<bool> has_full_pkey(PortId port, Partition partition);
  // Whether `port.guid` is a port GUID and not an alias. False while that is pending.
  bool is_port_guid(PortId port);
  // The result contains at least the NodeRecord of `port`, if there is one.
  QueryResult fetch_nodes(PortId port);
  // These two return null if the SA has no such record.
  MaybePending<const NodeRecord*> find_node(PortId port);
  MaybePending<const LinkRecord*> find_link(Lid lid, uint8_t port_number);

 private:
  // The paths from one port to all, in one partition.
  struct MemberList {
    SaQuery query;
    Duration max_age;  // If `paths` is older, each of its ports has to be verified.
    QueryResult paths = kPending;
    bool is_current = true;
    const SaResult* paths_to_local = nullptr;  // If not null, it verifies some of the ports.
  };
  // The results for one partition, memoized for one run. An empty optional is not yet fetched.
  struct Tables {
    Partition partition;
    std::optional<MemberList> members{};
    std::optional<QueryResult> source_keys{};  // Method 2.
    bool are_source_keys_valid = false;
    std::optional<MemberList> full_members{};  // Method 1.
    bool has_tried_limited_member = false;
    std::optional<MaybePending<Guid>> limited_member{};  // Under QoS. Zero if none was found.
  };

  bool uses_tables() const { return max_age_ != Duration() && !context_.sa_trust.is_restricted(); }
  Duration extend_lifetime(Duration lifetime) const { return std::max(lifetime, max_age_); }
  // The cache owner and lifetime of a probe for a full P_Key.
  VfId get_probe_owner() const { return uses_tables() ? VfId::none : owner_; }
  Duration get_probe_age() const { return uses_tables() ? kFullMembersLifetime : kLifetime; }
  QueryResult fetch_table(uint64_t comp_mask, const auto& record, Freshness freshness,
                          VfId owner = {}) {
    return deferred_.fetch(SaQuery::make_table(comp_mask, record, owner), freshness);
  }
  // A zero `partition` omits the P_Key component.
  SaQuery make_probe(PortId from, PortId to, Partition partition, VfId owner) const;
  MaybePending<bool> has_path(const SaQuery& query, Freshness freshness);
  MaybePending<bool> has_qos();
  MaybePending<bool> has_pkey(PortId port, Pkey pkey);
  Tables& get_tables(Partition partition);

  QueryResult fetch_paths_to(const Gid& destination, Duration max_age);
  MemberList fetch_list(const Gid& source, Partition partition, Duration max_age);
  void prepare_verification(MemberList& list);
  void refresh_list(MemberList& list);
  MaybePending<bool> is_listed(MemberList& list, PortId port);

  void try_limited_member(Tables& tables, const Gid& member);
  QueryResult fetch_source_keys(Tables& tables);
  MaybePending<bool> probe_member(Tables& tables, PortId port);
  MaybePending<bool> check_full_member(PortId port, Partition partition, bool is_member);

  MaybePending<const PathRecord*> find_unrestricted_loopback(PortId port, Freshness freshness);
  MaybePending<bool> is_limited_under_qos(PortId port, Partition partition, Freshness freshness);
  MaybePending<Guid> find_limited_member(Partition partition);
  MaybePending<bool> is_full_without_loopback(PortId port, Partition partition);

  bool is_only_guid_of_port(PortId port);

  const Context& context_;
  DeferredQuery& deferred_;
  VfId owner_;
  Duration max_age_{};
  std::vector<Tables> tables_;
  QueryResult nodes_ = kPending;
  QueryResult pkey_tables_ = kPending;
  MaybePending<bool> has_qos_ = kPending;
};

}  // namespace madtun
