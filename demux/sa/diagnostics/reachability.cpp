#include "demux/sa/diagnostics/reachability.hpp"

#include <algorithm>
#include <map>

#include "async/wait.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun {
namespace {

// One end of a path. Only its nonzero fields are included in the component mask.
struct PathEnd {
  Lid lid;
  Gid gid;
};

Mad make_path_request(uint8_t method, const PathEnd& source, const PathEnd& destination,
                      Pkey pkey) {
  const auto select_bit = [](auto field, uint64_t bit) { return field ? bit : 0; };
  const uint64_t comp_mask =
      select_bit(source.lid, PathRecord::kSlid) | select_bit(source.gid, PathRecord::kSgid) |
      select_bit(destination.lid, PathRecord::kDlid) |
      select_bit(destination.gid, PathRecord::kDgid) | select_bit(pkey, PathRecord::kPkey);
  return make_sa_request(method, comp_mask | PathRecord::kPathCount,
                         PathRecord{.dgid = destination.gid,
                                    .sgid = source.gid,
                                    .dlid = destination.lid,
                                    .slid = source.lid,
                                    .reversible_numpath = 1,
                                    .pkey = pkey ? Pkey::full(pkey.partition()) : Pkey()});
}

Mad make_path_get(const PathEnd& source, const PathEnd& destination, Pkey pkey = {}) {
  return make_path_request(UMAD_METHOD_GET, source, destination, pkey);
}

// A VF can be removed at any suspension point, so no pointer to one is kept across a co_await.
class ReachCheck {
 public:
  ReachCheck(const Context& context, SaClient& client, AddressResolver resolver,
             const ReachQuery& query)
      : context_(context),
        client_(client),
        resolver_(std::move(resolver)),
        vf_id_(query.vf),
        is_for_owner_(query.is_for_owner),
        peer_{query.lid, query.gid} {}

  Task<ReachResult> run_check() {
    const bool is_ip_address = result_.is_ip_address = is_peer_ip_address();
    if (!is_ip_address) {
      locate_peer();
    } else if (check_vf() == none) {
      result_.unreachable_reason = co_await resolve_ip_address();
    }
    const PeerKind initial_peer_kind = result_.peer_kind;
    if (check_vf() == none && result_.unreachable_reason == none)
      result_.unreachable_reason = co_await find_unreachable_reason();
    if (check_vf() != none || has_failed_query_)
      result_ = {check_vf() != none ? check_vf() : sa_silent, initial_peer_kind};
    result_.is_ip_address = is_ip_address;
    result_.sibling = context_.vfs.find(sibling_id_);
    if (result_.peer_kind == PeerKind::sibling && result_.sibling == nullptr)
      co_return ReachResult{unknown_peer, PeerKind::sibling};
    co_return result_;
  }

 private:
  using enum ReachResult::UnreachableReason;
  using PeerKind = ReachResult::PeerKind;
  struct Query {
    std::optional<Future<std::optional<Mad>>> future;  // Empty once it has been awaited.
    std::optional<Mad> response;
  };

  // An IPv6 address has the form of a GID in another subnet. It is taken as an IP address if the VF
  // has one of that family.
  bool is_peer_ip_address() const {
    const Vf* const vf = context_.vfs.find(vf_id_);
    if (port_.is_roce() || vf == nullptr || !peer_.gid) return false;
    const uint64_t prefix = peer_.gid.prefix.value();
    return is_ipv4(peer_.gid) || (prefix != port_.subnet_prefix && prefix != kDefaultSubnetPrefix &&
                                  !std::ranges::all_of(vf->policy.addresses, is_ipv4));
  }

  // Replaces the IP address in `peer_` by its GID.
  Task<ReachResult::UnreachableReason> resolve_ip_address() {
    constexpr Duration kPollInterval = 20ms, kResolveTimeout = 1400ms;
    const Gid address = peer_.gid;
    if (!std::ranges::contains(context_.vfs.find(vf_id_)->view.ip_interface.addresses,
                               is_ipv4(address), is_ipv4)) {
      co_return no_address;
    }
    const Partition partition = context_.vfs.find(vf_id_)->policy.get_address_partition();
    if (const Vf* const sibling = context_.vfs.find_by_address(partition, address);
        sibling != nullptr &&
        std::ranges::contains(sibling->view.ip_interface.addresses, address)) {
      sibling_id_ = sibling->id;
      result_.peer_kind = PeerKind::sibling;
      peer_.gid = sibling->get_gid();
      co_return none;
    }
    for (const Time deadline = context_.now + kResolveTimeout;
         context_.now < deadline && check_vf() == none;) {
      if (const auto resolution = resolver_(*context_.vfs.find(vf_id_), address)) {
        if (resolution->result != ResolveResult::resolved) co_return vf_not_active;
        peer_.gid = resolution->gid;
        locate_peer();
        co_return none;
      }
      co_await SleepUntil(context_.timers, context_.now + kPollInterval);
    }
    co_return no_neighbor;
  }

  // A connection between IP addresses is in their partition, and a shared VF has no other kind.
  std::vector<Pkey> list_usable_pkeys(const Vf& vf) const {
    std::vector<Pkey> pkeys = vf.pkeys.get_preferred_keys();
    const Partition partition = vf.policy.get_address_partition();
    if (partition && (result_.is_ip_address || vf.shares_guid()))
      std::erase_if(pkeys, [&](Pkey pkey) { return pkey.partition() != partition; });
    return pkeys;
  }

  Task<ReachResult::UnreachableReason> find_unreachable_reason() {
    const Vf* const sibling = context_.vfs.find(sibling_id_);
    if (sibling != nullptr && !sibling->is_usable) co_return peer_not_active;
    if (port_.is_roce()) co_return not_on_roce;
    const bool is_peer_lid = bool{peer_.lid};
    const Gid vf_gid = context_.vfs.find(vf_id_)->get_gid();
    const std::vector<Pkey> pkeys = list_usable_pkeys(*context_.vfs.find(vf_id_));
    const bool lacks_pkey =
        context_.vfs.find(vf_id_)->inactive_reason == InactiveReason::pkey_missing;
    if (result_.peer_kind == PeerKind::local_port) {
      peer_ = local_port_;
      add_peer_table(port_.pkeys);
    } else if (sibling != nullptr) {
      add_peer_table(sibling->pkeys.get_table());
    } else if (is_for_owner_) {
      co_await resolve_peer_lid();
    } else {
      if (const bool exists = co_await resolve_remote_peer(); !exists) co_return unknown_peer;
      if (has_accepted_key()) co_await read_peer_pkeys();
    }

    co_await probe_peer_pkeys(pkeys);
    for (const Pkey pkey : pkeys) {
      if (!pkey.can_communicate_with(find_peer_pkey(pkey))) continue;
      result_.pkey = pkey;
      const PathEnd source{.gid = vf_gid};
      const PathRecord* const path = co_await query_path(source, peer_, pkey);
      if (path == nullptr) co_return no_route;
      result_.path = *path;
      if (result_.peer_kind != PeerKind::remote_port) co_return none;
      // The owner of a resolved address is in the partition, but may be a VF with a limited key.
      bool may_be_unreachable_vf = !pkey.is_full();
      if (!result_.is_ip_address) may_be_unreachable_vf = co_await may_be_alias(*path, is_peer_lid);
      if (may_be_unreachable_vf) result_.peer_kind = PeerKind::possible_alias;
      co_return none;
    }
    if (lacks_pkey) co_return vf_not_active;
    if (is_for_owner_) co_return no_route;

    co_await probe_peer_pkeys(port_.pkeys);
    // Limited membership of the default partition is what isolates tenants, so it is reported as
    // the reason only for a VF that has no other P_Key.
    for (const Pkey pkey : pkeys) {
      if (!find_peer_pkey(pkey) || (pkey.partition() == kDefaultPartition && pkeys.size() > 1))
        continue;
      result_.pkey = pkey;
      co_return both_limited;
    }
    co_return no_common_partition;
  }

  // Determines whether the peer is the local port or one of its VFs.
  void locate_peer() {
    const bool is_local_port =
        !port_.is_roce() && (port_.has_lid(peer_.lid) || peer_.gid == local_port_.gid);
    if (const Vf* const sibling = is_local_port ? nullptr : find_sibling()) {
      sibling_id_ = sibling->id;
      result_.peer_kind = PeerKind::sibling;
    } else if (is_local_port || (port_.is_roce() && context_.tables.has_gid(peer_.gid))) {
      result_.peer_kind = PeerKind::local_port;
    }
  }

  const Vf* find_sibling() const {
    if (port_.is_roce()) {
      const Vf* const vf = context_.vfs.find(vf_id_);
      return vf != nullptr ? context_.vfs.find_by_gid(peer_.gid, vf->policy.vlans.front())
                           : nullptr;
    }
    for (const Vf* vf : context_.vfs.get_all()) {
      // A duplicate GUID addresses the other port, which has registered it.
      if (vf->identity.inactive_reason == InactiveReason::duplicate_guid) continue;
      if (vf->view.guid && port_.make_gid(vf->view.guid) == peer_.gid) return vf;
    }
    return nullptr;
  }

  // Returns false only if the peer's address denotes the physical port at the end of `path`. A LID
  // also denotes every alias of its port.
  Task<bool> may_be_alias(PathRecord path, bool is_peer_lid) {
    // An owner may not learn whether the port has aliases, so a LID denotes its resolved GID.
    if (is_for_owner_ && is_peer_lid) co_return bool{peer_.lid};
    if (!is_peer_lid && can_query_nodes()) {
      const NodeRecord* const node = co_await query_node(path.dlid);
      co_return node == nullptr || node->node.port_guid != path.dgid.guid;
    }
    const PathEnd destination{path.dlid};
    const Mad* const paths = co_await query_sa(
        make_path_request(UMAD_SA_METHOD_GET_TABLE, local_port_, destination, path.pkey));
    co_return paths == nullptr || SaRecords(*paths).size() != 1;
  }

  // A path to a LID may be to any of that port's aliases, so the port's own GID is preferred.
  // Returns whether that GID has replaced the peer's LID.
  Task<bool> resolve_peer_lid() {
    if (!peer_.lid || !can_query_nodes()) co_return false;
    const NodeRecord* const node = co_await query_node(peer_.lid);
    if (node != nullptr) peer_ = {.gid = port_.make_gid(node->node.port_guid)};
    co_return node != nullptr;
  }

  // Returns whether the peer exists.
  Task<bool> resolve_remote_peer() {
    if (co_await resolve_peer_lid()) co_return true;
    if (co_await query_path(local_port_, peer_)) co_return true;
    // The SA returns no record both for a port that shares no partition with the local port and for
    // one that does not exist. But if a destination has one port's LID and another's GID, OpenSM
    // rejects the request as invalid only if both exist.
    const PathEnd mismatched =
        peer_.lid ? PathEnd{peer_.lid, local_port_.gid} : PathEnd{port_.lid, peer_.gid};
    const Mad* const response = co_await query_sa(make_path_get(local_port_, mismatched));
    co_return response != nullptr && response->header().get_status_code() == Status::sa_invalid;
  }

  // Even with its key, the SA returns nothing for a port that shares no partition with this one.
  Task<> read_peer_pkeys() {
    const PathRecord* const path = co_await query_path(local_port_, peer_);
    if (path == nullptr) co_return;
    const Mad request = make_sa_request(UMAD_SA_METHOD_GET_TABLE, PkeyTableRecord::kLid,
                                        PkeyTableRecord{path->dlid});
    const Mad* const response = co_await query_sa(request);
    if (response == nullptr) co_return;
    // A switch has a table for each of its ports, and its own is that of port 0.
    std::optional<uint8_t> first_port;
    SaRecords(*response).for_each<PkeyTableRecord>([&](const PkeyTableRecord& table) {
      if (!first_port) first_port = table.port_num;
      if (table.port_num == first_port) add_peer_table(table.pkeys);
    });
  }

  // Finds at least the peer's P_Keys for the partitions of `pkeys`, which the local port has.
  Task<> probe_peer_pkeys(std::vector<Pkey> pkeys) {
    if (result_.has_all_peer_pkeys) co_return;
    std::erase_if(pkeys, std::logical_not());
    // The first query of every partition is sent concurrently.
    for (const Pkey pkey : pkeys) start_query(make_path_get(local_port_, peer_, pkey));
    for (const Pkey pkey : pkeys) add_peer_pkey(co_await probe_partition(pkey.partition()));
  }

  // Returns the peer's P_Key for a partition of the local port, or zero if none is detectable.
  Task<Pkey> probe_partition(Partition partition) {
    const Pkey full = Pkey::full(partition), limited = Pkey::limited(partition);
    const bool is_local_full = context_.tables.get_pkey(partition).is_full();
    if (const PathRecord* const path = co_await query_path(local_port_, peer_, full)) {
      // Only a full member has a path from a limited member, or from itself.
      if (!is_local_full) co_return full;
      const PathEnd peer{path->dlid};
      const PathRecord* const loopback_path = co_await query_path(peer, peer, full);
      co_return loopback_path != nullptr ? full : limited;
    }
    if (is_local_full) co_return Pkey();
    if (partition == kDefaultPartition) co_return limited;  // Every port is a member.
    // Any port that the local limited member reaches is a full member, and reaches all members.
    const PathRecord* const any_path = co_await query_path(local_port_, PathEnd(), full);
    if (any_path == nullptr) co_return Pkey();
    const PathEnd full_member{.gid = any_path->dgid};
    const PathRecord* const member_path = co_await query_path(full_member, peer_, full);
    co_return member_path != nullptr ? limited : Pkey();
  }

  // For the peer's P_Key table, or one of its blocks.
  void add_peer_table(const auto& pkeys) {
    for (const Pkey pkey : pkeys) add_peer_pkey(pkey);
    result_.has_all_peer_pkeys = true;
  }
  // Keeps one P_Key for each partition, and prefers full membership.
  void add_peer_pkey(Pkey pkey) {
    std::vector<Pkey>& pkeys = result_.peer_pkeys;
    const auto it = std::ranges::find(pkeys, pkey.partition(), &Pkey::partition);
    if (it == pkeys.end()) {
      if (pkey) pkeys.push_back(pkey);
    } else if (pkey.is_full()) {
      *it = pkey;
    }
  }
  Pkey find_peer_pkey(Pkey pkey) const {
    const auto it = std::ranges::find(result_.peer_pkeys, pkey.partition(), &Pkey::partition);
    return it != result_.peer_pkeys.end() ? *it : Pkey();
  }

  // Sends `request`, unless it has been sent before or another query has failed.
  Query& start_query(const Mad& request) {
    const auto [it, is_new] = queries_.try_emplace(request.view<Octets<kMadSize>>());
    if (is_new && !has_failed_query_)
      it->second.future = client_.send_request(request, is_for_owner_ ? vf_id_ : VfId::none);
    return it->second;
  }
  // Returns null once any query has timed out or found the SA busy. The check then runs to its end
  // without suspending, and its result is discarded.
  Task<const Mad*> query_sa(Mad request) {
    Query& query = start_query(request);
    if (query.future && !has_failed_query_) {
      query.response = co_await *query.future;
      query.future.reset();
      has_failed_query_ =
          !query.response || query.response->header().get_status_code() == Status::busy;
    }
    co_return has_failed_query_ ? nullptr : &*query.response;
  }
  Task<const PathRecord*> query_path(PathEnd source, PathEnd destination, Pkey pkey = {}) {
    co_return find_record<PathRecord>(co_await query_sa(make_path_get(source, destination, pkey)));
  }
  Task<const NodeRecord*> query_node(Lid lid) {
    const Mad request = make_sa_request(UMAD_METHOD_GET, NodeRecord::kLid, NodeRecord{lid});
    co_return find_record<NodeRecord>(co_await query_sa(request));
  }
  template <class Record>
  static const Record* find_record(const Mad* response) {
    const bool has_record = response != nullptr && SaRecords(*response).size() != 0;
    return has_record ? &response->view<SaMad<Record>>().record : nullptr;
  }

  ReachResult::UnreachableReason check_vf() const {
    const Vf* const vf = context_.vfs.find(vf_id_);
    if (vf == nullptr) return vf_not_active;
    if (vf->policy.pkeys.empty() && !port_.is_roce()) return no_partition;
    return vf->is_usable ? none : vf_not_active;
  }
  bool can_query_nodes() const {
    return context_.sa_trust.is_hardened == false || has_accepted_key();
  }
  bool has_accepted_key() const { return context_.sa_trust.key == SaTrust::Key::accepted; }

  const Context& context_;
  const Port& port_ = context_.port;
  const PathEnd local_port_{.gid = port_.make_gid(port_.guid)};
  SaClient& client_;
  AddressResolver resolver_;
  VfId vf_id_, sibling_id_{};
  bool is_for_owner_;
  PathEnd peer_;
  std::map<Octets<kMadSize>, Query> queries_;  // By request.
  bool has_failed_query_ = false;
  ReachResult result_;
};

}  // namespace

Task<> check_reachability(const Context& context, SaClient& client, AddressResolver resolver,
                          ReachQuery query) {
  if (Vf* const vf = context.vfs.find(query.vf); vf != nullptr && query.is_for_owner) {
    vf->has_owner_reach_check = true;
    co_await SleepUntil(context.timers,
                        std::max(context.now, vf->flow.rate_limiter.get_next_allowed_time()));
  }
  ReachCheck check(context, client, std::move(resolver), query);
  const ReachResult result = co_await check.run_check();
  Vf* const vf = context.vfs.find(query.vf);
  if (vf != nullptr && query.is_for_owner) vf->has_owner_reach_check = false;
  query.on_result(vf, result);
}

}  // namespace madtun
