// `madtun trace`, the drop history, and `madtun explain`.
#include <algorithm>

#include "daemon/api/requests.hpp"
#include "daemon/port/owner_view.hpp"
#include "demux/explanation.hpp"
#include "mad/names.hpp"

namespace madtun {
namespace {

// Collects the latest drops that match a request, from one queue at a time.
class LatestDrops {
 public:
  static constexpr size_t kMaxListed = 8192;

  explicit LatestDrops(const DropsRequest& request)
      : request_(request), capacity_(std::min(request.last, kMaxListed)) {}

  bool is_empty() const { return drops_.empty(); }

  // A drop may have moved to `queue` from a queue that was added earlier. It is listed once.
  void add(const std::deque<DropHistory::Drop>& queue, bool should_skip_removed = false) {
    for (auto drop = queue.rbegin(); drop != queue.rend(); ++drop) {
      if (should_skip_removed && drop->is_vf_removed) continue;
      if (!request_.filter.matches(drop->record) || drops_.contains(drop->serial)) continue;
      if (is_full()) {
        ++omitted_count_;
        if (capacity_ == 0 || drop->serial < drops_.begin()->first) continue;
        drops_.erase(drops_.begin());
      }
      drops_.emplace(drop->serial, drop->record);
    }
  }
  void add(const DropHistory::VfHistory& history) {
    add(history.drops);
    if (history.evicted_count != 0)
      losses_.push_back({history.last_evicted_serial, history.evicted_count});
  }

  Json to_json() const {
    Json list = Json::array();
    if (count_lost() != 0) list.push_back(TraceLoss{count_lost()});
    for (const auto& [serial, record] : drops_) list.push_back(add_mad_names(record));
    return list;
  }

 private:
  struct Loss {
    uint64_t last_serial, count;
  };

  bool is_full() const { return drops_.size() == capacity_; }

  // If the list has the requested length, drops older than all of its entries do not count as lost.
  uint64_t count_lost() const {
    if (capacity_ == 0) return 0;
    const bool has_requested_count = drops_.size() == request_.last;
    uint64_t count = has_requested_count ? 0 : omitted_count_;
    for (const Loss& loss : losses_) {
      if (!has_requested_count || loss.last_serial > drops_.begin()->first) count += loss.count;
    }
    return count;
  }

  const DropsRequest& request_;
  size_t capacity_;
  std::map<uint64_t, TraceRecord> drops_;  // By serial.
  std::deque<Loss> losses_;
  uint64_t omitted_count_ = 0;
};

// Returns the redacted drops among the latest kPerVfCapacity of `vf`. Whether older ones are still
// stored depends on the other VFs, so they all count as evicted.
DropHistory::VfHistory make_owner_history(const DropHistory& history, const Vf& vf) {
  DropHistory::VfHistory result;
  for (const DropHistory::Drop* drop : history.list_latest(vf.policy.name, vf.policy.instance)) {
    if (const auto record = redact_for_owner(drop->record))
      result.drops.push_front({drop->serial, *record});
    result.last_evicted_serial = drop->serial - 1;
  }
  for (const Counters::Row& row : vf.counters.rows) {
    if (row.reason != Reason::none && is_visible_to_owner(row)) result.evicted_count += row.count;
  }
  result.evicted_count -= std::min<uint64_t>(result.evicted_count, result.drops.size());
  return result;
}

Json list_drops_for_owner(const SnapshotReader& reader, const DropsRequest& request) {
  LatestDrops latest(request);
  const DropHistory& history =
      *reader.read_snapshot([](const Daemon& daemon) { return &daemon.get_tracer().get_drops(); });
  const auto add_drops = [&](const PortService& /*port*/, const Vf& vf) {
    latest.add(make_owner_history(history, vf));
  };
  reader.visit_vfs({.on_vf = add_drops}, request.filter.vf);
  return latest.to_json();
}

// Ends an owner's trace once it has no VF left, so that a former owner occupies no connection.
void end_trace_with_scope(Daemon& daemon, const ControlConnectionPtr& client) {
  auto is_scope_empty = [&daemon, scope = client->scope,
                         checked_config = std::weak_ptr<const Config>()]() mutable {
    const std::shared_ptr<const Config> config = daemon.get_shared_config();
    if (std::exchange(checked_config, config).lock() == config) return false;
    return std::ranges::none_of(
        config->vfs, [&](const VfConfig& vf) { return scope.contains(vf.policy.instance); });
  };
  daemon.get_waiting_clients().add_waiter(
      client, is_scope_empty, kNever, [](const ControlConnectionPtr& owner) {
        owner->send_final_line(make_error_line(
            Failure(Failure::kNotFound, "the traced VFs were deleted, or have another owner")));
      });
}

}  // namespace

Json handle_query(const SnapshotReader& reader, const DropsRequest& request) {
  if (reader.get_scope().is_restricted()) return list_drops_for_owner(reader, request);
  const std::string& only_vf = request.filter.vf;
  std::vector<std::string> owners{only_vf};
  if (only_vf.empty()) {
    const auto config = reader.get_config();
    for (const VfConfig& vf : config->vfs) owners.push_back(vf.policy.name);
  }
  LatestDrops latest(request);
  reader.read_snapshot([&](const Daemon& daemon) {
    // If `only_vf` exists, the drops of a removed VF with that name are another tenant's.
    latest.add(daemon.get_tracer().get_drops().get_shared_queue(),
               daemon.find_vf(only_vf).has_value());
    // Drops outlive their VF, so an unknown VF name is an error only if no drop matches it.
    if (latest.is_empty() && !only_vf.empty()) daemon.get_vf(only_vf);
  });
  reader.for_each(owners, [&](const Daemon& daemon, const std::string& owner) {
    if (const DropHistory::VfHistory* history = daemon.get_tracer().get_drops().find_history(owner))
      latest.add(*history);
  });
  return latest.to_json();
}

// An operator's VF need not exist yet, so that a trace can capture the first MADs of a VF that is
// added later.
void handle_command(Daemon& daemon, const TraceRequest& request,
                    const ControlConnectionPtr& client) {
  const std::string& vf = request.filter.vf;
  TraceStart start;
  if (client->scope.is_restricted()) {
    if (!vf.empty()) daemon.get_vf(vf, client->scope);
    end_trace_with_scope(daemon, client);
  } else if (!vf.empty() && !daemon.find_vf(vf)) {
    start.absence = make_missing_vf_failure(daemon.get_config(), vf).what();
  }
  client->send_line({{"result", start}});
  daemon.get_tracer().subscribe(client, request.filter);
}

static ExplainReply explain_mad(const Daemon& daemon, const ExplainRequest& request) {
  const auto [port, vf] = daemon.get_vf(request.vf);
  const auto address_bytes = parse_hex(request.address).value_or(std::vector<uint8_t>());
  const auto* const address = view_as<GuestAddress>(address_bytes);
  if (address == nullptr)
    throw std::runtime_error("invalid address: expected " + std::to_string(sizeof(GuestAddress)) +
                             " bytes in hexadecimal");
  const auto [steps, verdict, later] =
      port.get_router().explain(vf.id, {*address, /*timeout=*/1s, request.mad});

  const MadHeader& header = request.mad.header();
  ExplainReply reply{.vf = vf.policy.name,
                     .class_ = get_class_name(header.mgmt_class),
                     .method = get_method_name(header.mgmt_class, header.method),
                     .attribute = get_attribute_name(header.mgmt_class, header.attr_id),
                     .verdict = std::string(get_name(verdict.action)),
                     .reason = to_optional_text(get_reason_info(verdict.reason).name),
                     .remedy = to_optional_text(get_reason_info(verdict.reason).remedy),
                     .later = later};
  for (const auto& [check, passed, detail] : steps) {
    reply.steps.push_back({std::string(check), passed, detail});
  }
  if (verdict.reason == Reason::vf_not_active) {
    reply.remedy = "It is " + describe_vf_state(vf, port.get_router().get_port()) + ".";
  }
  return reply;
}

ExplainReply handle_query(const SnapshotReader& reader, const ExplainRequest& request) {
  return reader.read_snapshot([&](const Daemon& daemon) { return explain_mad(daemon, request); });
}

}  // namespace madtun
