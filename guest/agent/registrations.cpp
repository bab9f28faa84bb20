#include "guest/agent/registrations.hpp"

#include <algorithm>
#include <iostream>
#include <random>
#include <ranges>

#include "async/backoff.hpp"
#include "mad/sa_records.hpp"
#include "mad/text.hpp"
#include "os/fd.hpp"
#include "os/files.hpp"

namespace madtun {
namespace {

constexpr Milliseconds kAttemptTimeout = 2s;
constexpr Duration kInitialBackoff = 100ms, kMaxBackoff = 30s;
constexpr Duration kMaxRateLimitDelay = 400ms;
constexpr Duration kSaveDelay = 100ms;  // Coalesces a burst of joins into one write.
constexpr size_t kMaxWrites = 4096;     // Bounds pending_requests_ and deferred_writes_.

// One entry of the file.
struct SavedRecord {
  Be64 expires;  // On the monotonic clock, which is valid until reboot.
  Octets<kMadSize> request;
};

auto& get_group(auto& mad) { return mad.template view<SaMad<McMemberRecord>>().record; }
auto& get_service(auto& mad) { return mad.template view<SaMad<ServiceRecord>>().record; }

bool is_group(const Mad& mad) { return mad.header().attr_id == McMemberRecord::kAttribute; }
bool is_service(const Mad& mad) { return mad.header().attr_id == ServiceRecord::kAttribute; }

bool is_removal(const Mad& write) {
  return is_registration(write.header()) ? write.header().method == UMAD_SA_METHOD_DELETE
                                         : write.view<SaMad<InformInfo>>().record.subscribe == 0;
}

Time get_lease_expiry(const Mad& write) {
  const bool has_lease = is_service(write) &&
                         write.view<SaMad<ServiceRecord>>().has_components(ServiceRecord::kLease) &&
                         get_service(write).service_lease != UINT32_MAX;
  return has_lease ? Clock::now() + std::chrono::seconds(get_service(write).service_lease) : kNever;
}

std::string describe_record(const Mad& write) {
  if (is_group(write)) return "the membership of " + to_string(get_group(write).mgid);
  if (is_service(write)) return "the record of service " + std::to_string(get_service(write).id);
  return "the subscription to trap " + std::to_string(write.view<SaMad<InformInfo>>().record.trap);
}

void log_refusal(const Mad& write) {
  std::cerr
      << "madtun-agent: " << describe_record(write)
      << " was refused on this host; for the reason, run madtun trace --drops --last 20 there\n";
}

}  // namespace

GuestRegistrations::GuestRegistrations(Link& host, const Port& port, std::string path)
    : host_(host), port_(port), path_(std::move(path)) {
  load_records();
  restore_task_.start();
}

GuestRegistrations::~GuestRegistrations() {
  if (save_timer_.is_set()) save_records();
}

GuestRegistrations::Key GuestRegistrations::make_key(const Mad& write) {
  const auto key = [&](const auto& fields) {
    return Key(write.header().attr_id, std::ranges::to<std::vector>(to_bytes(fields)));
  };
  if (is_group(write)) return key(get_group(write).mgid);
  if (is_service(write))
    return key(ServiceRecord{.id = get_service(write).id, .pkey = get_service(write).pkey});
  InformInfo subscription = write.view<SaMad<InformInfo>>().record;
  subscription.reserved = 0;
  subscription.subscribe = 0;
  subscription.qp_and_response_time = 0;
  subscription.reserved_and_producer = subscription.get_producer();
  return key(subscription);
}

// A trusted guest may also write records for other ports. Those do not depend on its VF.
bool GuestRegistrations::is_vf_write(const Mad& mad) const {
  const MadHeader& header = mad.header();
  if (!is_sa(header) || !is_sa_write(header) || mad.size() > kMadSize) return false;
  if (is_group(mad)) return get_group(mad).portgid.guid == port_.guid;
  if (is_service(mad)) return get_service(mad).gid.guid == port_.guid;
  return header.attr_id == InformInfo::kAttribute && header.method == UMAD_METHOD_SET;
}

void GuestRegistrations::send(const GuestPacket& packet) {
  const Mad& mad = packet.mad;
  if (is_vf_write(mad)) {
    if (attempt_ && attempt_->key == make_key(mad)) {
      if (deferred_writes_.size() < kMaxWrites) deferred_writes_.push_back(packet);
      return;
    }
    std::erase_if(pending_requests_,
                  [&](const Mad& existing) { return existing.header().tid == mad.header().tid; });
    if (is_removal(mad)) {
      remove_record(mad);
    } else {
      if (pending_requests_.size() == kMaxWrites) pending_requests_.pop_front();
      pending_requests_.push_back(mad);
    }
  }
  host_.send(packet);
}

void GuestRegistrations::on_response(const Mad& response) {
  const MadHeader& header = response.header();
  if (!is_sa(header)) return;
  if (attempt_ && attempt_->tid == header.tid) {
    attempt_->status = header.get_status_code();
    return attempt_ended_.notify_all();
  }
  const auto request = std::ranges::find_if(pending_requests_, [&](const Mad& pending) {
    return pending.header().tid == header.tid && pending.header().attr_id == header.attr_id;
  });
  if (request == pending_requests_.end()) return;
  if (header.get_status_code() == Status::ok) add_record(*request, response);
  pending_requests_.erase(request);
}

void GuestRegistrations::add_record(const Mad& request, const Mad& response) {
  Record record{request, get_lease_expiry(request)};
  record.request.resize(kMadSize);
  if (is_group(request)) {
    // The SA may delete a group when its last member leaves, so the stored request has every
    // component that creates the group.
    McMemberRecord& group = get_group(record.request);
    group = get_group(response);
    group.require_exact_mtu_and_rate();
    const auto existing = records_.find(make_key(record.request));
    const uint8_t old_join_state =
        existing == records_.end() ? 0 : get_group(existing->second.request).get_join_state();
    group.set_join_state(old_join_state | get_group(request).get_join_state());
    record.request.view<SaHeader>().comp_mask = McMemberRecord::kToJoin | McMemberRecord::kToCreate;
  }
  const Key key = make_key(record.request);
  if (records_.size() < kMaxRecords || records_.contains(key)) records_[key] = std::move(record);
  schedule_save();
}

// A record that a program removes is never restored, whether or not the removal succeeds.
void GuestRegistrations::remove_record(const Mad& request) {
  const Key key = make_key(request);
  const auto clear_join_state = [&](Mad& record_request) {
    if (!is_group(record_request)) return true;
    McMemberRecord& group = get_group(record_request);
    group.set_join_state(
        static_cast<uint8_t>(group.get_join_state() & ~get_group(request).get_join_state()));
    return group.get_join_state() == 0;
  };
  for (auto it = pending_requests_.begin(); it != pending_requests_.end();)
    it = make_key(*it) == key && clear_join_state(*it) ? pending_requests_.erase(it) : it + 1;
  const auto entry = records_.find(key);
  if (entry == records_.end()) return;
  if (clear_join_state(entry->second.request)) records_.erase(entry);
  schedule_save();
}

void GuestRegistrations::on_host_lost() {
  if (std::exchange(is_host_lost_, true)) return;
  for (auto& [key, record] : records_) record.state = Record::State::missing;
  // A response that restore_records() has not processed yet came from the previous host.
  if (attempt_) attempt_->status.reset();
  attempt_ended_.notify_all();
}

void GuestRegistrations::on_port_changed() {
  if (!port_.is_active()) return;
  is_host_lost_ = false;
  for (auto& [key, record] : records_) {
    if (record.state == Record::State::refused) record.state = Record::State::missing;
  }
  // The same applies to a refusal that restore_records() has not processed yet.
  if (attempt_ && attempt_->status != Status::ok) attempt_->status.reset();
  port_changed_.notify_all();
}

Task<> GuestRegistrations::restore_records() {
  std::minstd_rand generator(generate_random_bits());
  ExponentialBackoff backoff(kInitialBackoff, kMaxBackoff);
  for (Key key;;) {
    while (!send_next_restore_request(key)) {
      backoff.reset();
      co_await port_changed_.wait();
    }
    co_await attempt_ended_.wait(Clock::now() + kAttemptTimeout);
    key = attempt_->key;
    const Status status = std::exchange(attempt_, {})->status.value_or(Status::busy);
    Record& record = records_.at(key);
    // The host reports its rate limit on subscriptions with the same status as a full quota.
    const bool should_retry =
        status == Status::busy ||
        (status == Status::sa_no_resources && key.first == InformInfo::kAttribute &&
         backoff.get_last_delay() < kMaxRateLimitDelay);
    if (!should_retry) {
      record.state = status == Status::ok ? Record::State::registered : Record::State::refused;
      if (status != Status::ok) log_refusal(record.request);
    }
    for (const GuestPacket& packet : std::exchange(deferred_writes_, {})) send(packet);
    if (should_retry) {
      const Duration delay = backoff.next_delay(static_cast<uint32_t>(generator()));
      const bool has_port_changed = co_await port_changed_.wait(Clock::now() + delay);
      if (!has_port_changed) continue;
    }
    backoff.reset();
  }
}

// Selects the missing records round-robin, so that one that gets no response does not block the
// others. Returns false if none is missing, or if the port cannot send.
bool GuestRegistrations::send_next_restore_request(const Key& previous_key) {
  const Time now = Clock::now();
  const auto needs_restore = [now](const auto& entry) {
    return entry.second.state == Record::State::missing && entry.second.expires > now;
  };
  auto next = std::find_if(records_.upper_bound(previous_key), records_.end(), needs_restore);
  if (next == records_.end()) next = std::ranges::find_if(records_, needs_restore);
  const auto pkey = std::ranges::find_if(port_.pkeys, &Pkey::operator bool);
  if (next == records_.end() || !port_.is_active() || pkey == port_.pkeys.end()) return false;

  const auto& [key, record] = *next;
  GuestPacket packet{{{.lid = port_.sm_lid, .qp = kGsiQp, .sl = port_.sm_sl},
                      VirtualPkeyIndex(static_cast<uint16_t>(pkey - port_.pkeys.begin()))},
                     kAttemptTimeout,
                     record.request};
  // The GUID may have changed, if the SM assigns it.
  if (is_group(packet.mad)) get_group(packet.mad).portgid = port_.make_gid(port_.guid);
  if (is_service(packet.mad)) get_service(packet.mad).gid = port_.make_gid(port_.guid);
  if (record.expires != kNever)
    get_service(packet.mad).service_lease = static_cast<uint32_t>((record.expires - now) / 1s + 1);
  packet.mad.header().tid = Tid(++last_tid_);
  attempt_ = Attempt{key, packet.mad.header().tid};
  host_.send(packet);
  return true;
}

void GuestRegistrations::schedule_save() { save_timer_.set_if_earlier(Clock::now() + kSaveDelay); }

void GuestRegistrations::load_records() {
  const std::string content = read_file(path_, kMaxRecords * sizeof(SavedRecord)).value_or("");
  const Bytes bytes(reinterpret_cast<const uint8_t*>(content.data()), content.size());
  for (size_t index = 0; index < bytes.size() / sizeof(SavedRecord); ++index) {
    const SavedRecord& saved = *view_as<SavedRecord>(bytes.subspan(index * sizeof(SavedRecord)));
    const Mad request(saved.request);
    const Time expires{Duration(static_cast<Duration::rep>(saved.expires))};
    records_[make_key(request)] = {request, expires, Record::State::missing};
  }
}

void GuestRegistrations::save_records() {
  std::erase_if(records_, [this, now = Clock::now()](const auto& entry) {
    return entry.second.expires <= now && !(attempt_ && attempt_->key == entry.first);
  });
  std::string content;
  for (const auto& [key, record] : records_) {
    const SavedRecord saved{static_cast<uint64_t>(record.expires.time_since_epoch().count()),
                            record.request.view<Octets<kMadSize>>()};
    content.append_range(to_bytes(saved));
  }
  try {
    replace_file(path_, content);
  } catch (const std::runtime_error& error) {  // The records remain in memory.
    std::cerr << "madtun-agent: " << error.what() << '\n';
  }
}

}  // namespace madtun
