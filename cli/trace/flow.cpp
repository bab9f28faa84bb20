#include "cli/trace/flow.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "cli/trace/record_text.hpp"

namespace madtun {
namespace {

int64_t get_time_us(const TraceRecord& record) { return record.get_time_since_epoch().count(); }

// On InfiniBand only some messages have a GRH.
uint64_t get_peer_key(const TraceRecord& record) {
  return record.peer_lid ? record.peer_lid.value() : IdHash()(record.peer_gid.value_or(Gid()));
}

uint64_t get_process_key(const TraceRecord& record) {
  return std::hash<std::string>()(record.vf.value_or("")) << 32 | record.pid.value_or(0);
}

bool is_on_wire(const TraceRecord& record) {
  if (record.event || is_missing_response(record)) return false;
  return record.is_inbound() || record.verdict == "forward";
}

std::optional<int64_t> find_first_time_us(const Exchange& exchange, bool is_inbound) {
  for (const TraceRecord& record : exchange.records) {
    if (is_on_wire(record) && record.is_inbound() == is_inbound) return get_time_us(record);
  }
  return std::nullopt;
}

int64_t compute_clock_offset_us(const Exchange& near_end, const Exchange& far_end) {
  int64_t offset_us = 0;
  const auto far_send = find_first_time_us(far_end, false);
  const auto near_receipt = find_first_time_us(near_end, true);
  if (far_send && near_receipt) offset_us = std::min(offset_us, *near_receipt - *far_send - 1);
  const auto near_send = find_first_time_us(near_end, false);
  const auto far_receipt = find_first_time_us(far_end, true);
  if (near_send && far_receipt) offset_us = std::max(offset_us, *near_send - *far_receipt);
  return offset_us;
}

Flow make_flow(std::shared_ptr<const Exchange> near_end, std::shared_ptr<const Exchange> far_end) {
  Flow flow{std::move(near_end), std::move(far_end)};
  for (const TraceRecord& record : flow.near_end->records)
    flow.steps.push_back({&record, false, get_time_us(record)});
  if (!flow.far_end) return flow;
  if (flow.near_end->port_index != flow.far_end->port_index)
    flow.clock_offset_us = compute_clock_offset_us(*flow.near_end, *flow.far_end);
  std::vector<Flow::Step> near_steps = std::exchange(flow.steps, {}), far_steps;
  for (const TraceRecord& record : flow.far_end->records)
    far_steps.push_back({&record, true, get_time_us(record) + flow.clock_offset_us});
  // Between two VFs of a port, a send and its receipt have the same time.
  std::ranges::merge(near_steps, far_steps, std::back_inserter(flow.steps),
                     [](const Flow::Step& left, const Flow::Step& right) {
                       const auto get_order = [](const Flow::Step& step) {
                         return std::pair(step.time_us, step.record->direction != "out");
                       };
                       return get_order(left) < get_order(right);
                     });
  return flow;
}

// An established connection may be idle for days, so its end becomes a flow of its own.
bool is_complete(const Exchange& exchange, int64_t now_us) {
  constexpr int64_t kSettleTimeUs = 1'000'000, kMaxIdleTimeUs = 35'000'000;
  const TraceRecord& last = exchange.records.back();
  const bool is_settled = exchange.is_finished || last.reason || last.attribute == "RTU";
  return now_us - get_time_us(last) >= (is_settled ? kSettleTimeUs : kMaxIdleTimeUs);
}

}  // namespace

bool is_missing_response(const TraceRecord& record) {
  return record.is_inbound() && !record.mad.header().is_response() &&
         (record.reason == "no_response" || record.reason == "no_path" ||
          record.reason == "sa_silent");
}

FlowAssembler::ExchangePtr FlowAssembler::find_exchange(const Key& key) const {
  const auto it = by_key_.find(key);
  return it != by_key_.end() ? it->second.lock() : nullptr;
}

FlowAssembler::ExchangePtr FlowAssembler::create_exchange(size_t port_index, bool is_cm,
                                                          bool is_initiator) {
  return exchanges_.emplace_back(std::make_shared<Exchange>(port_index, is_cm, is_initiator));
}

// A message that matched no connection has no wire ID, so the IDs in its payload identify it.
void FlowAssembler::add_cm_record(size_t port_index, TraceRecord record) {
  const auto [header, local_id, remote_id] = record.mad.view<CmIds>();
  const bool is_request = !record.event && is_connection_request(header);
  const bool is_from_guest = !record.event && !record.is_inbound() && !record.own;
  // A SIDR exchange has one ID, which is the requester's.
  const CommId peer_id = record.is_inbound() || (is_sidr(header) && !is_request) ? local_id
                         : is_request                                            ? CommId()
                                                                                 : remote_id;
  const CommId guest_id = record.guest_id.value_or(is_from_guest ? local_id : CommId());
  std::vector<Key> keys;
  if (record.wire_id) keys.emplace_back(port_index, KeyKind::wire_id, 0, record.wire_id->value());
  if (peer_id)
    keys.emplace_back(port_index, KeyKind::peer_id, get_peer_key(record), peer_id.value());
  if (guest_id)
    keys.emplace_back(port_index, KeyKind::guest_id, get_process_key(record), guest_id.value());

  ExchangePtr exchange;
  for (const Key& key : keys) {
    exchange = find_exchange(key);
    if (exchange && is_request && exchange->is_finished) exchange = nullptr;
    if (exchange || record.wire_id) break;
  }
  if (!exchange) exchange = create_exchange(port_index, true, !record.is_inbound());
  for (const Key& key : keys) by_key_[key] = exchange;
  if (exchange->link_id == 0)
    exchange->link_id =
        (exchange->is_initiator ? record.wire_id.value_or(CommId()) : peer_id).value();
  exchange->is_finished |= record.event || record.verdict == "refuse";
  exchange->records.push_back(std::move(record));
}

void FlowAssembler::add_initiator_record(size_t port_index, TraceRecord record) {
  const MadHeader& header = record.mad.header();
  const Key guest_key{port_index, KeyKind::guest_tid, get_process_key(record) ^ header.mgmt_class,
                      record.guest_tid.value_or(Tid()).value()};
  // A failed send has neither side, and its MAD is the one for the wire.
  const Tid wire_tid = record.wire_tid.value_or(record.guest_tid ? Tid() : header.tid);
  const Key wire_key{port_index, KeyKind::wire_tid, header.mgmt_class, get_low_half(wire_tid)};
  const bool is_request = !record.is_inbound() && (record.guest_tid || record.wire_tid);

  std::vector<ExchangePtr> exchanges;
  if (!is_request && wire_tid) {
    const auto [first, end] = by_wire_tid_.equal_range(wire_key);
    for (const auto& [key, exchange] : std::ranges::subrange(first, end)) {
      if (!exchange.expired()) exchanges.push_back(exchange.lock());
    }
  }
  if (exchanges.empty()) {
    ExchangePtr exchange = record.guest_tid ? find_exchange(guest_key) : nullptr;
    // The service checks a join with a query of its own, whose response has the guest's TID.
    if (exchange && is_request && exchange->records.front().mad.header().is_response()) {
      exchange->records.clear();
      exchange->is_finished = false;
    }
    // The `no_path` for a response has the time of that response.
    if (exchange && exchange->is_finished &&
        (is_request || record.time != exchange->records.back().time)) {
      exchange = nullptr;
    }
    if (!exchange) exchange = create_exchange(port_index, false, true);
    if (record.guest_tid) by_key_[guest_key] = exchange;
    if (wire_tid && exchange->link_id != get_low_half(wire_tid)) {
      exchange->link_id = get_low_half(wire_tid);
      by_wire_tid_.emplace(wire_key, exchange);
    }
    exchanges.push_back(std::move(exchange));
  }
  for (const ExchangePtr& exchange : exchanges) {
    std::vector<TraceRecord>& records = exchange->records;
    // The `no_path` for a cached result precedes the verdict of its request.
    const bool precedes_request = records.empty() && record.reason == "no_path";
    const bool is_late_request =
        is_request && records.size() == 1 && records[0].reason == "no_path";
    exchange->is_finished =
        !precedes_request && (record.is_inbound() || record.reason || record.verdict == "answer" ||
                              (!header.expects_response() && record.verdict != "queue"));
    records.insert(is_late_request ? records.begin() : records.end(), record);
  }
}

// The guest has another TID than the peer, and a response that is not sent has only the guest's.
void FlowAssembler::add_responder_record(size_t port_index, TraceRecord record) {
  const MadHeader& header = record.mad.header();
  const uint32_t wire_tid = get_low_half(record.wire_tid.value_or(Tid()));
  const Key peer_key{port_index, KeyKind::peer_tid, get_peer_key(record) << 8 | header.mgmt_class,
                     wire_tid};
  const Key guest_key{port_index, KeyKind::served_tid, header.mgmt_class,
                      get_low_half(record.guest_tid.value_or(Tid()))};
  ExchangePtr exchange = find_exchange(record.wire_tid ? peer_key : guest_key);
  if (!exchange || (exchange->is_finished && record.is_inbound()))
    exchange = create_exchange(port_index, false, false);
  if (record.wire_tid) {
    by_key_[peer_key] = exchange;
    exchange->link_id = wire_tid;
  }
  if (record.guest_tid) by_key_[guest_key] = exchange;
  exchange->is_finished = record.verdict != "queue" && !header.expects_response();
  exchange->records.push_back(std::move(record));
}

void FlowAssembler::add_record(TraceRecord record, size_t source_index) {
  const size_t port_index =
      port_indexes_
          .try_emplace({source_index, record.host.value_or(""), record.port}, port_indexes_.size())
          .first->second;
  if (record.event == TraceRecord::kConnectionEvent)
    return add_cm_record(port_index, std::move(record));
  const std::pair vf_key(port_index, record.vf.value_or(""));
  if (record.event) return state_changes_[vf_key].push_back(std::move(record));
  if (!record.is_inbound() && record.pid && !record.queued_us) {
    SendTimes& sender = senders_[vf_key][*record.pid];
    if (sender.process.empty()) sender.process = format_process(record);
    sender.times_us.push_back(get_time_us(record));
  }
  const MadHeader& header = record.mad.header();
  if (header.mgmt_class == UMAD_CLASS_CM) return add_cm_record(port_index, std::move(record));
  if (record.is_inbound() == header.is_response() || is_missing_response(record))
    return add_initiator_record(port_index, std::move(record));
  add_responder_record(port_index, std::move(record));
}

std::vector<Flow> FlowAssembler::pop_flows(std::optional<int64_t> now_us) {
  const auto make_link_key = [](const Exchange& exchange) {
    const MadHeader& header = exchange.records.front().mad.header();
    return std::pair(exchange.link_id,
                     exchange.is_cm ? 0 : header.mgmt_class << 16 | header.attr_id);
  };
  std::multimap<std::pair<uint32_t, int>, ExchangePtr> responders;
  for (const ExchangePtr& exchange : exchanges_) {
    if (!exchange->is_initiator && exchange->link_id != 0)
      responders.emplace(make_link_key(*exchange), exchange);
  }
  std::vector<Flow> flows;
  std::unordered_set<const Exchange*> linked, popped;
  const auto pop_if_complete = [&](const ExchangePtr& near_end, const ExchangePtr& far_end) {
    if (now_us &&
        !(is_complete(*near_end, *now_us) && (!far_end || is_complete(*far_end, *now_us))))
      return;
    flows.push_back(make_flow(near_end, far_end));
    popped.insert({near_end.get(), far_end.get()});
  };
  for (const ExchangePtr& exchange : exchanges_) {
    if (!exchange->is_initiator) continue;
    const auto key = make_link_key(*exchange);
    const auto it = responders.lower_bound(key);
    const bool is_linked = it != responders.end() && it->first == key;
    const ExchangePtr far_end = is_linked ? responders.extract(it).mapped() : nullptr;
    linked.insert(far_end.get());
    pop_if_complete(exchange, far_end);
  }
  for (const ExchangePtr& exchange : exchanges_) {
    if (!exchange->is_initiator && !linked.contains(exchange.get()))
      pop_if_complete(exchange, nullptr);
  }
  std::ranges::stable_sort(flows, {}, [](const Flow& flow) { return flow.steps.front().time_us; });

  std::erase_if(exchanges_,
                [&](const ExchangePtr& exchange) { return popped.contains(exchange.get()); });
  const auto is_popped = [&](const auto& entry) {
    return popped.contains(entry.second.lock().get());
  };
  std::erase_if(by_key_, is_popped);
  std::erase_if(by_wire_tid_, is_popped);
  if (now_us) discard_old_context(*now_us);
  return flows;
}

// Bounds the memory of a live trace.
void FlowAssembler::discard_old_context(int64_t now_us) {
  constexpr int64_t kRetentionUs = 60'000'000;
  constexpr size_t kMaxStateChanges = 64;
  std::erase_if(senders_, [&](auto& vf_entry) {
    std::erase_if(vf_entry.second, [&](auto& entry) {
      std::deque<int64_t>& times = entry.second.times_us;
      times.erase(times.begin(), std::ranges::lower_bound(times, now_us - kRetentionUs));
      return times.empty();
    });
    return vf_entry.second.empty();
  });
  std::erase_if(state_changes_, [&](auto& entry) {
    std::deque<TraceRecord>& changes = entry.second;
    while (changes.size() > kMaxStateChanges) changes.pop_front();
    return changes.back().cause == "removed" && get_time_us(changes.back()) < now_us - kRetentionUs;
  });
}

FlowAssembler::Sender FlowAssembler::find_busiest_sender(size_t port_index,
                                                         const TraceRecord& record,
                                                         int64_t start_us, int64_t end_us) const {
  Sender busiest;
  const auto it = senders_.find({port_index, record.vf.value_or("")});
  if (it == senders_.end()) return busiest;
  for (const auto& [pid, sender] : it->second) {
    const auto count = static_cast<size_t>(std::ranges::upper_bound(sender.times_us, end_us) -
                                           std::ranges::lower_bound(sender.times_us, start_us));
    if (pid != record.pid && count > busiest.mad_count) busiest = {sender.process, count};
  }
  return busiest;
}

std::vector<const TraceRecord*> FlowAssembler::list_faults(size_t port_index,
                                                           const OptionalText& vf, int64_t start_us,
                                                           int64_t end_us) const {
  std::vector<const TraceRecord*> faults;
  for (const OptionalText& name : {OptionalText(""), vf}) {
    const auto it = name ? state_changes_.find({port_index, *name}) : state_changes_.end();
    if (it == state_changes_.end()) continue;
    std::map<std::string, const TraceRecord*> latest;  // By subject.
    for (const TraceRecord& change : it->second) {
      const TraceRecord*& entry = latest[*change.event];
      const bool has_fault = entry != nullptr && entry->cause;
      if (get_time_us(change) <= start_us) {
        // A service that restarts has not yet seen the fault of its SM.
        if (change.event == "port" && !change.cause) latest["sm"] = nullptr;
        entry = &change;
      } else if (get_time_us(change) <= end_us && !has_fault && change.cause != "port_closed" &&
                 change.cause != "removed") {
        entry = &change;
      }
    }
    for (const TraceRecord* change : latest | std::views::values) {
      if (change != nullptr && change->cause) faults.push_back(change);
    }
  }
  return faults;
}

}  // namespace madtun
