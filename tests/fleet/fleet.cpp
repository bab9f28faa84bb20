#include "tests/fleet/fleet.hpp"

#include <ranges>

#include "demux/router.hpp"
#include "demux/sa/records/registrations.hpp"

namespace madtun::fleet {
namespace {

constexpr Duration kTransitTime = 10us, kMaxQueueDelay = 10s, kStartupPeriod = 1min;
constexpr size_t kMaxQueueLength = 200'000;  // Of ib_umad's receive list.
constexpr size_t kSlotCount = kGuidsPerBlock - 1;
constexpr Milliseconds kGuestTimeout = 2s;

Mad make_job_path_query(Guid source, Guid destination) {
  constexpr uint64_t kServiceIdReversibleAndQosClass =
      get_component_bit(0) | get_component_bit(1) | get_component_bit(11) | get_component_bit(14);
  return make_sa_request(UMAD_METHOD_GET,
                         PathRecord::kSgid | PathRecord::kDgid | PathRecord::kPkey |
                             PathRecord::kPathCount | kServiceIdReversibleAndQosClass,
                         PathRecord{.service_id = 0x0106'4000,
                                    .dgid = make_fleet_gid(destination),
                                    .sgid = make_fleet_gid(source),
                                    .reversible_numpath = 0x81,
                                    .pkey = kJobPkey});
}

Mad make_join_request(Guid member, size_t group_index) {
  return make_sa_request(
      UMAD_METHOD_SET, McMemberRecord::kToJoin | McMemberRecord::kToCreate,
      McMemberRecord{.mgid = Gid::make(uint64_t{0xff15} << 48, Guid(group_index + 1)),
                     .portgid = make_fleet_gid(member),
                     .pkey = kJobPkey,
                     .scope_state = 1});
}

}  // namespace

// A router, the kernel below it, and one client that sends a series of requests.
class Fleet::Host final : RouterDelegate {
 public:
  struct ClientRequest {
    std::optional<size_t> vf_index;  // Empty for a request that bypasses the router.
    Mad mad;
  };

  Host(Fleet& fleet, size_t index) : fleet_(fleet), index_(index) {}

  void start_router() {
    const FleetOptions& options = fleet_.options_;
    Port port{{.state = LinkState::active,
               .lid = get_host_lid(index_),
               .sm_lid = kModelSmLid,
               .subnet_prefix = kDefaultSubnetPrefix,
               .guid = get_host_guid(index_)},
              {options.default_pkey, kJobPkey}};
    if (options.has_sm_events) port.device_index = 0;
    std::vector<VfPolicy> vfs;
    for (size_t slot = 1; slot <= options.vf_count; ++slot) {
      vfs.push_back({.name = std::to_string(slot),
                     .guid_mode = GuidMode::configured,
                     .guid = get_host_guid(index_, slot),
                     .pkeys = {kJobPkey}});
    }
    router_.emplace(static_cast<RouterDelegate&>(*this), port, PersistentState(), fleet_.now_);
    router_->configure({}, vfs, fleet_.now_);
    schedule_router();
  }

  void notify_sm_change() {
    router_->on_sm_changed(fleet_.now_);
    schedule_router();
  }

  // Each request is repeated until it succeeds, and the next follows its response.
  void start_client(size_t request_count, std::function<ClientRequest(size_t)> make_request) {
    remaining_count_ = request_count;
    make_request_ = std::move(make_request);
    send_client_request();
  }
  bool is_client_running() const { return remaining_count_ != 0; }
  Time get_client_end_time() const { return client_end_time_; }

  void receive_response(const Mad& response) {
    if (outstanding_.erase(get_low_half(response.header().tid)) == 0) return;
    if (response.header().tid == direct_tid_) return on_client_response(response);
    WirePacket packet{.address = {{.lid = kModelSmLid, .qp = kGsiQp}}, .mad = response};
    router_->route_from_wire(packet, fleet_.now_);
    schedule_router();
  }

  bool is_converged(size_t group_count) const {
    const size_t active_count = std::min(fleet_.options_.vf_count, kSlotCount);
    const ModelSa::HostRecords& records = fleet_.sa_.get_records(index_);
    return router_ && router_->is_sa_responding() && active_vfs_.size() == active_count &&
           std::ranges::equal(records.guids, router_->get_guid_table()) &&
           records.memberships.size() == active_count * group_count;
  }

 private:
  void schedule_router() {
    const Time deadline = std::max(router_->get_next_deadline(), fleet_.now_);
    if (deadline >= router_time_) return;
    router_time_ = deadline;
    fleet_.schedule(deadline, [this, deadline] {
      if (router_time_ != deadline) return;
      router_time_ = kNever;
      router_->advance(fleet_.now_);
      schedule_router();
    });
  }

  void send_client_request() {
    client_end_time_ = fleet_.now_;
    if (remaining_count_ == 0) return;
    ClientRequest request = make_request_(remaining_count_ - 1);
    client_tid_ = request.mad.header().tid = Tid(++client_serial_);
    send_client_attempt(request);
  }

  void send_client_attempt(const ClientRequest& request) {
    fleet_.schedule(fleet_.now_ + kGuestTimeout, [this, tid = client_tid_] {
      if (client_tid_ != tid) return;
      ClientRequest retry = make_request_(remaining_count_ - 1);
      retry.mad.header().tid = tid;
      send_client_attempt(retry);
    });
    if (!request.vf_index) {
      direct_tid_ = client_tid_;
      outstanding_[get_low_half(direct_tid_)] = kNever;  // The kernel's retries keep the TID.
      return fleet_.submit_request(index_, request.mad);
    }
    GuestPacket packet{{{.lid = kModelSmLid, .qp = kGsiQp}}, kGuestTimeout, request.mad};
    router_->route_from_guest(router_->get_vfs().get_all().at(*request.vf_index)->id,
                              AttachmentId{*request.vf_index + 1}, packet, fleet_.now_);
    schedule_router();
  }

  void on_client_response(const Mad& response) {
    if (response.header().tid != client_tid_ || response.header().status != 0) return;
    client_tid_ = direct_tid_ = {};
    --remaining_count_;
    fleet_.schedule(fleet_.now_ + 1us, [this] { send_client_request(); });
  }

  bool send_to_wire(const WireAddress& /*address*/, const Mad& mad, Milliseconds timeout,
                    VfId /*sender*/) override {
    const Time deadline = fleet_.now_ + timeout;
    const Tid tid = mad.header().tid;
    if (!outstanding_.emplace(get_low_half(tid), deadline).second) return false;
    fleet_.schedule(deadline, [this, deadline, header = mad.header()] {
      const auto it = outstanding_.find(get_low_half(header.tid));
      if (it == outstanding_.end() || it->second != deadline) return;
      outstanding_.erase(it);
      WirePacket packet{.timed_out = true, .mad = Mad(to_bytes(header))};
      router_->route_from_wire(packet, fleet_.now_);
      schedule_router();
    });
    fleet_.submit_request(index_, mad);
    return true;
  }
  Reason send_to_guest(AttachmentId /*attachment*/, const GuestAddress& /*address*/,
                       const Mad& mad) override {
    on_client_response(mad);
    return Reason::none;
  }
  bool register_methods(const Registration& /*registration*/) override { return true; }
  uint32_t generate_random() override { return static_cast<uint32_t>(fleet_.random_()); }
  void record_event(const madtun::Event& /*event*/) override {}
  void on_vf_changed(const Vf& vf) override {
    if (vf.inactive_reason == InactiveReason::none) {
      active_vfs_.insert(vf.id);
    } else {
      fleet_.deactivation_count_ += active_vfs_.erase(vf.id);
    }
  }
  // A configured GUID does not wait for the disk.
  uint64_t store_record(const StoredRecord& /*record*/) override { return 0; }
  void erase_record(const StoredRecord& /*record*/) override {}

  Fleet& fleet_;
  const size_t index_;
  std::map<uint32_t, Time> outstanding_;  // The deadline of each TID.
  std::set<VfId> active_vfs_;
  std::function<ClientRequest(size_t)> make_request_;
  size_t remaining_count_ = 0;
  uint64_t client_serial_ = 0;
  Tid client_tid_, direct_tid_;  // Zero if no such request is outstanding.
  Time client_end_time_;
  Time router_time_ = kNever;  // Of the event that calls advance().
  std::optional<Router> router_;
};

Fleet::Fleet(const FleetOptions& options)
    : options_(options), random_(options.seed), sa_(options.host_count) {
  const auto start_all = [this](const std::function<void(Host&, size_t)>& start,
                                size_t group_count) {
    for (size_t index = 0; index < hosts_.size(); ++index)
      schedule(now_ + draw_duration(kStartupPeriod), [&, index] { start(*hosts_[index], index); });
    run_for(kStartupPeriod);
    const auto is_started = [&](const auto& host) { return host->is_converged(group_count); };
    if (!run_until([&] { return std::ranges::all_of(hosts_, is_started); }, 1h))
      throw std::runtime_error("the fleet did not start within an hour");
  };
  for (size_t index = 0; index < options.service_count; ++index)
    hosts_.push_back(std::make_unique<Host>(*this, index));
  start_all([](Host& host, size_t /*index*/) { host.start_router(); }, 0);
  const size_t vf_count = std::min(options.vf_count, kSlotCount);
  start_all(
      [&](Host& host, size_t index) {
        host.start_client(vf_count * options.group_count, [index, vf_count](size_t serial) {
          const size_t vf_index = serial % vf_count;
          return Host::ClientRequest{
              vf_index, make_join_request(get_host_guid(index, vf_index + 1), serial / vf_count)};
        });
      },
      options.group_count);
}

Fleet::~Fleet() = default;

void Fleet::schedule(Time time, std::move_only_function<void()> action) {
  events_.push({time, ++event_count_, std::move(action)});
}

Duration Fleet::draw_duration(Duration limit) {
  return Duration(std::uniform_int_distribution<Duration::rep>(0, limit.count())(random_));
}

bool Fleet::draw_loss() {
  return loss_rate_ > 0 && std::bernoulli_distribution(loss_rate_)(random_);
}

void Fleet::run_for(Duration duration) {
  const Time end_time = now_ + duration;
  while (!events_.empty() && events_.top().time <= end_time) {
    now_ = events_.top().time;
    auto action = std::move(events_.top().action);
    events_.pop();
    action();
  }
  now_ = end_time;
}

std::optional<Duration> Fleet::run_until(const std::function<bool()>& condition, Duration timeout) {
  const Time start_time = now_;
  for (; !condition(); run_for(100ms)) {
    if (now_ >= start_time + timeout) return std::nullopt;
  }
  return now_ - start_time;
}

void Fleet::submit_request(size_t host, const Mad& mad) {
  ++request_count_;
  const bool is_overloaded =
      queue_.size() > 1 && last_queue_delay_ > kMaxQueueDelay && !is_sa_write(mad.header());
  if (now_ < downtime_end_time_ || is_overloaded || queue_.size() >= kMaxQueueLength || draw_loss())
    return;
  queue_.push_back({host, mad, now_});
  if (!std::exchange(is_serving_, true))
    schedule(now_ + kTransitTime, [this] { serve_next_request(); });
}

void Fleet::serve_next_request() {
  if (now_ < stall_end_time_) return schedule(stall_end_time_, [this] { serve_next_request(); });
  is_serving_ = !queue_.empty();
  if (!is_serving_) return;
  Request request = std::move(queue_.front());
  queue_.pop_front();
  last_queue_delay_ = now_ - request.arrival_time;
  const auto cost = std::chrono::duration_cast<Duration>(
      sa_.handle_request(request.host, request.mad) * options_.cost_factor);
  sa_cpu_time_ += cost;
  schedule(now_ + cost, [this] { serve_next_request(); });
  if (draw_loss()) return;
  schedule(now_ + cost + kTransitTime, [this, response = std::move(request)] {
    hosts_[response.host]->receive_response(response.mad);
  });
}

void Fleet::stall_sa(Duration duration) { stall_end_time_ = now_ + duration; }

// The new SM's first sweep sends ClientReregister to every port.
void Fleet::restart_sm(Duration downtime) {
  downtime_end_time_ = now_ + downtime;
  queue_.clear();
  sa_.clear_records();
  if (!options_.has_sm_events) return;
  for (const auto& host : hosts_)
    schedule(downtime_end_time_ + draw_duration(100ms), [&host] { host->notify_sm_change(); });
}

Duration Fleet::launch_job(size_t peer_count, bool is_direct) {
  const Time start_time = now_;
  for (size_t index = 0; index < hosts_.size(); ++index) {
    hosts_[index]->start_client(peer_count, [this, index, is_direct](size_t serial) {
      const Guid peer = get_host_guid((index + 1 + serial) % options_.host_count);
      return Host::ClientRequest{
          is_direct ? std::nullopt : std::optional<size_t>(0),
          make_job_path_query(get_host_guid(index, is_direct ? 0 : 1), peer)};
    });
  }
  if (!run_until([this] { return std::ranges::none_of(hosts_, &Host::is_client_running); }, 1h))
    throw std::runtime_error("the launch did not end within an hour");
  return std::ranges::max(hosts_ | std::views::transform(&Host::get_client_end_time)) - start_time;
}

bool Fleet::is_converged() const {
  return std::ranges::all_of(
      hosts_, [this](const auto& host) { return host->is_converged(options_.group_count); });
}

}  // namespace madtun::fleet
