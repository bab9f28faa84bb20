#include "demux/sa/sa_rules.hpp"

#include "demux/sa/filter/partition_gets.hpp"
#include "demux/sa/filter/record_filters.hpp"
#include "demux/sa/request_kind.hpp"

namespace madtun {
namespace {

Verdict check_tenant_query(const Port& port, const Vf& vf, const Mad& query) {
  if (query.header().attr_id == PathRecord::kAttribute) {
    const auto& path = query.view<SaMad<PathRecord>>();
    if (path.has_components(PathRecord::kPkey) &&
        !vf.pkeys.has_partition(path.record.pkey.partition()))
      return refuse(Reason::foreign_partition, Status::sa_no_records);
    // The SA returns a path to a group only from a member, so the response would reveal membership.
    const bool is_foreign_source =
        (path.has_components(PathRecord::kSgid) && path.record.sgid != vf.get_gid()) ||
        (path.has_components(PathRecord::kSlid) && !port.has_lid(path.record.slid));
    if (has_multicast_destination(path) && is_foreign_source)
      return refuse(Reason::foreign_gid, Status::sa_no_records);
  } else if (query.header().attr_id == McMemberRecord::kAttribute) {
    const auto& member = query.view<SaMad<McMemberRecord>>();
    if (member.has_components(McMemberRecord::kPortGid) &&
        member.record.portgid.guid != vf.view.guid)
      return refuse(Reason::foreign_gid, Status::sa_denied);
  }
  return allow();
}

// The request need not contain an existing group's partition; check_and_join() queries that.
bool is_in_vf_partition(const Vf& vf, const Mad& set) {
  if (set.header().attr_id == ServiceRecord::kAttribute)
    return vf.pkeys.has_partition(set.view<SaMad<ServiceRecord>>().record.pkey.partition());
  const auto& join = set.view<SaMad<McMemberRecord>>();
  const Partition mgid_partition = get_ipoib_partition(join.record.mgid);
  return (!mgid_partition || vf.pkeys.has_partition(mgid_partition)) &&
         (!join.has_components(McMemberRecord::kPkey) ||
          vf.pkeys.has_partition(join.record.pkey.partition()));
}

constexpr Duration kGroupTableLifetime = 500ms;

// Returns the query that shows the partition of the group in `join`: a Get of that group, or in a
// burst of joins the table of all groups. A group that is newer than the table is not checked here,
// so the table serves only a join with a P_Key, which the SA compares with the group's. A
// hardened SA returns the table only with its key, and then with a record for every member.
SaQuery choose_group_query(const Context& context, Vf& vf, const Mad& join) {
  const auto& request = join.view<SaMad<McMemberRecord>>();
  RateLimiter& limiter = vf.flow.group_lookup_limiter;
  if (!limiter.is_allowed(context.now) && request.has_components(McMemberRecord::kPkey) &&
      context.sa_trust.is_hardened != true) {
    return SaQuery::make_table(0, McMemberRecord());
  }
  limiter.charge(Flow::kGroupLookupCost, context.now);
  return SaQuery::make_get(McMemberRecord::kMgid, McMemberRecord{.mgid = request.record.mgid},
                           vf.id);
}

// Since the join was checked, the group may have been created or the VF's P_Key removed.
bool has_joined_foreign_group(const Vf& vf, const Mad& request, const Mad& response) {
  return request.header().attr_id == McMemberRecord::kAttribute &&
         request.header().method == UMAD_METHOD_SET &&
         response.header().get_status_code() == Status::ok &&
         !vf.pkeys.has_partition(response.view<SaMad<McMemberRecord>>().record.pkey.partition());
}

// The SA shows a service record with P_Key 0 to every port. So a tenant's write with no P_Key
// applies to its own partition, and its query with no P_Key to every record that it may see.
void resolve_service_pkey(const Vf& vf, const SaRegistrations& registrations, Mad& request) {
  auto& [sa, service] = request.view<SaMad<ServiceRecord>>();
  if (service.pkey) return;
  const uint8_t method = request.header().method;
  if (method != UMAD_METHOD_SET && method != UMAD_SA_METHOD_DELETE) {
    sa.comp_mask = sa.comp_mask & ~ServiceRecord::kPkey;
    return;
  }
  sa.comp_mask = sa.comp_mask | ServiceRecord::kPkey;
  service.pkey = get_default_service_pkey(vf.policy);
  const SaRegistrations::Records* const records = registrations.find_records(vf.id);
  if (method == UMAD_METHOD_SET || records == nullptr) return;
  // `pkeys` may have changed since the record was registered.
  SaRegistration::Key key{ServiceRecord::kAttribute, {}, service.id, service.pkey.value()};
  if (records->contains(key)) return;
  key.service_pkey = 0;
  const auto it = records->lower_bound(key);
  if (it != records->end() && !it->first.is_group() && it->first.service_id == key.service_id)
    service.pkey = it->second.pkey;
}

Event make_response_event(const Requester& to) {
  return {.direction = Direction::in,
          .peer = to.address.peer,
          .guest = Event::Side{.tid = to.tid},
          .attachment = to.attachment};
}

}  // namespace

Verdict SaRules::check_permission(const Vf& vf, const Mad& mad) const {
  using enum SaRequestKind;
  const MadHeader& header = mad.header();
  const SaRequestKind kind = classify_request(vf, mad);
  if (kind == report_response) return allow();
  if (header.is_response()) return drop(Reason::unsolicited_response);
  if (header.class_version != UMAD_SA_CLASS_VERSION)
    return refuse(Reason::malformed, Status::bad_version);
  const bool allows_rmpp = kind == pass_through && header.method >= UMAD_SA_METHOD_GET_TRACE_TABLE;
  if (mad.size() > kMadSize && !allows_rmpp) return refuse(Reason::malformed, Status::sa_invalid);
  if (kind == unfiltered_query) return refuse(Reason::sa_record_unfiltered, Status::sa_denied);
  if (kind == other_write) return refuse(Reason::sa_write, Status::sa_denied);
  const bool needs_alias = vf.shares_guid() && (kind == join || kind == write);
  return needs_alias ? refuse(Reason::needs_alias, Status::sa_denied) : allow();
}

// The SA authorises a write by the shared LID and cannot distinguish VFs, so it is checked here.
Verdict SaRules::check_write(const Outbound& out) const {
  const Vf& vf = out.vf;
  const Gid owner = get_owner_gid(out.mad);
  if (owner.guid != vf.view.guid) {
    // Even with `sa` open, a VF cannot write for the host's GID or another local VF's.
    const bool is_local = context_.tables.has_gid(context_.port.make_gid(owner.guid));
    return vf.policy.sa_is_open && !is_local ? allow()
                                             : refuse(Reason::foreign_gid, Status::sa_invalid_gid);
  }
  if (out.mad.header().method != UMAD_METHOD_SET) return allow();
  if (!vf.policy.sa_is_open) {
    if (owner != vf.get_gid()) return refuse(Reason::foreign_gid, Status::sa_invalid_gid);
    if (!is_in_vf_partition(vf, out.mad))
      return refuse(Reason::foreign_partition, Status::sa_denied);
  }
  const Reason reason = registrations_.check_quota(out);
  return reason == Reason::none ? allow() : refuse(reason, Status::sa_no_resources);
}

Verdict SaRules::check_payload(Outbound& out) const {
  using enum SaRequestKind;
  const SaRequestKind kind = out.requester.sa_kind = classify_request(out.vf, out.mad);
  if (kind == report_response) return allow(Action::consume);  // Already acknowledged.
  // It is sent with the default P_Key, so any other destination would bypass partition isolation.
  if (out.route.peer.lid != context_.port.sm_lid)
    return refuse(Reason::not_the_sm, Status::sa_invalid);
  if (out.vf.policy.sa_is_open && kind == pass_through) return allow();
  if (!out.vf.policy.sa_is_open) out.mad.view<SaHeader>().sm_key = 0;
  // Pad a short MAD with zeros, so that the SA reads exactly the bytes that were checked.
  out.mad.resize(kMadSize);
  out.mad.view<RmppMad>() = {.header = out.mad.header()};
  if (!out.vf.policy.sa_is_open && out.mad.header().attr_id == ServiceRecord::kAttribute)
    resolve_service_pkey(out.vf, registrations_, out.mad);
  if (kind == subscribe) return subscriptions_.check_request(out.vf, out.mad);
  if (kind == join || kind == write) return check_write(out);
  // A physical port's request would time out. The service's key is not added, since the SA is
  // configured to withhold these records from tenants.
  if (context_.sa_trust.is_hardened == true &&
      !is_allowed_untrusted(kind == path ? add_vf_gids(context_.port, out.vf, out.mad) : out.mad))
    return refuse(Reason::sa_hardened, Status::sa_denied);
  return check_tenant_query(context_.port, out.vf, out.mad);
}

Verdict SaRules::send(Outbound& out) {
  if (queries_.merge_retransmission(out)) return allow(Action::merge);
  switch (out.requester.sa_kind) {
    case SaRequestKind::query:
      if (context_.sa_trust.is_hardened != false && is_allowed_untrusted(out.mad))
        return respond_or_defer(out);
      return forward_query(out);
    case SaRequestKind::path:
      if (context_.policy.path_cache > 0s) subscriptions_.on_path_cache_used();
      return respond_or_defer(out);
    case SaRequestKind::join:
      return check_and_join(out);
    case SaRequestKind::subscribe:
      return subscriptions_.handle_request(out);
    case SaRequestKind::write:
      if (get_owner_gid(out.mad).guid == out.vf.view.guid)
        return registrations_.forward_write(out, registrations_.find_holder(out));
      [[fallthrough]];  // With `sa` open, a write for another port is not recorded.
    default:
      return transaction_manager_.forward_request(out);
  }
}

void SaRules::explain(const Outbound& out, Explanation& explanation) const {
  const auto add_note = [&](const char* note) { explanation.later_decisions.emplace_back(note); };
  switch (out.requester.sa_kind) {
    case SaRequestKind::query:
      return add_note(
          "The answer is filtered by the VF's `pkeys`; set `sa` to open for all records.");
    case SaRequestKind::path: {
      const Mad query = add_vf_gids(context_.port, out.vf, out.mad);
      if (find_paths(context_, queries_.get_cache_only_query(out.vf, true), prefetcher_, query))
        explanation.verdict = allow(Action::answer);
      return add_note("Only paths within the VF's `pkeys` are returned, so there may be none.");
    }
    case SaRequestKind::join:
      return add_note("The group is looked up first; one outside the VF's `pkeys` is refused.");
    case SaRequestKind::subscribe:
      return add_note("The service stores the subscription and filters each Report.");
    default:
      return add_note(out.vf.policy.sa_is_open
                          ? "The SA's response is forwarded unfiltered, since `sa` is open."
                          : "The SA determines the response.");
  }
}

Verdict SaRules::forward_query(Outbound& out) {
  translate_query(context_.port, out.vf, out.mad);
  const Verdict verdict = transaction_manager_.forward_request(out);
  // Restore the guest's original query, for the trace and for a refusal.
  translate_query(context_.port, out.vf, out.mad);
  out.mad.header().method = out.requester.method;
  return verdict;
}

void SaRules::record_verdict(Event event, VfId vf, const Mad& mad, Verdict verdict) {
  event.vf = context_.vfs.find(vf);
  event.mad = &mad;
  event.verdict = verdict;
  context_.record_event(event);
}

bool SaRules::try_respond(DeferredQuery& deferred, const Requester& to, const Mad& query) {
  const bool is_path = to.sa_kind == SaRequestKind::path;
  auto response = is_path ? find_paths(context_, deferred, prefetcher_,
                                       add_vf_gids(context_.port, deferred.get_vf(), query))
                          : query_each_partition(context_, deferred, query);
  if (!response) return false;
  Event event = make_response_event(to);
  const Verdict verdict = transaction_manager_.deliver_response(to, *response, &event);
  if (verdict.is_failure()) {
    record_verdict(event, to.vf, *response, verdict);
  } else if (is_path && response->header().get_status_code() == Status::sa_no_records) {
    // Tools that resolve a GUID report only a failure, so the trace records the query.
    record_verdict(event, to.vf, query, refuse(Reason::no_path, Status::sa_no_records));
  }
  return true;
}

Verdict SaRules::respond_or_defer(Outbound& out) {
  if (try_respond(queries_.get_cache_only_query(out.vf), out.requester, out.mad)) {
    ++out.vf.counters.cache_hits;
    return allow(Action::answer);
  }
  ++out.vf.counters.cache_misses;
  const auto run = [this](DeferredQuery& deferred) {
    try_respond(deferred, deferred.get_job().from, deferred.get_job().request);
  };
  // The query already has a verdict, so this one is recorded for the missing response.
  const auto on_failure = [this, from = out.requester, query = out.mad](Reason reason) {
    if (reason == Reason::no_response || reason == Reason::superseded) return;
    record_verdict(make_response_event(from), from.vf, query, drop(reason));
  };
  return queries_.start_job(
      out.vf, {out.requester, out.mad, out.route, out.timeout, run, on_failure}, &out.event);
}

Verdict SaRules::check_and_join(Outbound& out) {
  out.event.peer = out.route.peer;
  const CmProcessId holder = registrations_.find_holder(out);
  const SaQuery query = choose_group_query(context_, out.vf, out.mad);
  const auto run = [this, holder, query, event = out.event](DeferredQuery& deferred) {
    const DeferredQuery::Job& job = deferred.get_job();
    Vf& vf = deferred.get_vf();
    Mad join = job.request;
    const Gid mgid = join.view<SaMad<McMemberRecord>>().record.mgid;
    const QueryResult existing = query.owner == vf.id ? deferred.fetch_as_guest(query, 0s)
                                                      : deferred.fetch(query, kGroupTableLifetime);
    if (!existing) return;
    Outbound checked{vf, job.from, job.timeout, join, job.route, event};
    Verdict verdict = is_conclusive(&(*existing)->response) ? check_write(checked)
                                                            : refuse_busy_if(Reason::sa_silent);
    SaRecords((*existing)->response).for_each<McMemberRecord>([&](const McMemberRecord& record) {
      if (record.mgid == mgid && !vf.pkeys.has_partition(record.pkey.partition()))
        verdict = refuse(Reason::foreign_partition, Status::sa_denied);
    });
    if (!verdict.is_failure()) verdict = registrations_.forward_write(checked, holder);
    record_verdict(checked.event, vf.id, join, verdict);
    if (verdict.action != Action::refuse) return;
    join.convert_to_response(verdict.status);
    (void)transaction_manager_.deliver_response(job.from, join);
  };
  const auto on_failure = [this, join = out.mad, vf = out.vf.id, event = out.event](Reason reason) {
    record_verdict(event, vf, join,
                   drop(reason == Reason::no_response ? Reason::sa_silent : reason));
  };
  const Verdict verdict =
      queries_.start_job(out.vf, {out.requester, out.mad, out.route, out.timeout, run, on_failure});
  return verdict.is_failure() ? verdict : allow(Action::defer);
}

bool SaRules::try_filter(DeferredQuery& deferred, const Requester& to, const Mad& query,
                         const Mad& response, Event& event) {
  TenantView view(context_, deferred, to.vf);
  Mad table = make_empty_table(query, response.header().get_status_code());
  event.hidden_record_count = filter_records(view, query, response, table);
  if (deferred.is_pending()) return false;
  finish_table(table, to.method);
  const Verdict verdict = transaction_manager_.deliver_response(to, table, &event);
  record_verdict(event, to.vf, table, verdict);
  return true;
}

Verdict SaRules::on_response(const Transaction& transaction, Inbound& in) {
  const Mad& request = transaction.request;
  Vf& vf = *in.event.vf;
  if (transaction.is_shared()) {  // DeferredQueries responds to the guests.
    in.event.is_unfiltered = true;
    in.event.guest = {transaction.requester.tid,
                      vf.pkeys.at(transaction.requester.address.pkey_index)};
    return allow();
  }
  const SaRequestKind kind = transaction.requester.sa_kind;
  if (kind == SaRequestKind::query) return filter_response(transaction, in);
  if (vf.policy.sa_is_open)
    return transaction_manager_.deliver_response(transaction.requester, in.mad, &in.event);
  // `sa` was open when the request was sent, and is no longer.
  if (kind == SaRequestKind::pass_through && classify_request(vf, request) != kind)
    return drop(Reason::sa_record_unfiltered);
  if (has_joined_foreign_group(vf, request, in.mad)) {  // SaRegistrations leaves the group.
    Mad refusal = request;
    refusal.convert_to_response(Status::sa_denied);
    (void)transaction_manager_.deliver_response(transaction.requester, refusal, &in.event);
    return drop(Reason::foreign_partition);
  }
  return transaction_manager_.deliver_response(transaction.requester, in.mad, &in.event);
}

Verdict SaRules::filter_response(const Transaction& transaction, Inbound& in) {
  const Mad& request = transaction.request;
  Vf& vf = *in.event.vf;
  const Requester& from = transaction.requester;
  if (try_filter(queries_.get_cache_only_query(vf), from, request, in.mad, in.event))
    return allow(Action::defer);
  const auto response = std::make_shared<const Mad>(in.mad);
  const auto run = [this, request, response, event = in.event](DeferredQuery& deferred) mutable {
    if (deferred.charge_filtering(response->size()))
      try_filter(deferred, deferred.get_job().from, request, *response, event);
  };
  const auto on_failure = [this, response, id = vf.id, event = in.event](Reason reason) {
    record_verdict(event, id, *response, drop(reason));
  };
  // A retransmission is matched against the guest's original query.
  Mad original = request;
  translate_query(context_.port, vf, original);
  original.header().method = from.method;
  original.header().tid = from.tid;
  DeferredQuery::Job job{from, original, {}, transaction.timeout, run, on_failure};
  job.bytes = response->get_heap_size();
  job.is_charged = true;
  const Verdict verdict = queries_.start_job(vf, std::move(job));
  return verdict.is_failure() ? drop(verdict.reason) : allow(Action::defer);
}

Verdict SaRules::on_request(Inbound& in) {
  const MadHeader& header = in.mad.header();
  const bool is_report = header.method == UMAD_METHOD_REPORT && header.attr_id == UMAD_ATTR_NOTICE;
  return is_report ? subscriptions_.on_report(in) : drop(Reason::no_listener);
}

}  // namespace madtun
