// Many real routers and one model SA in one process, on simulated time and from a seed.
//
// The SA serves one request at a time, in order, whether or not its sender still waits. Like OpenSM
// it drops a query while its queue's delay is over 10 s. Each host's kernel discards a response
// that arrives after the request's timeout.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <queue>
#include <random>

#include "tests/fleet/model_sa.hpp"

namespace madtun::fleet {

struct FleetOptions {
  size_t host_count = 0;
  size_t service_count = host_count;  // The first hosts have a router.
  size_t vf_count = 7;                // Of each router. A port has slots for seven.
  size_t group_count = 4;             // Of each VF.
  bool has_sm_events = false;
  Pkey default_pkey{0xffff};  // Of every port.
  double cost_factor = 1;     // Of every request: 2 stands for an SA that is half busy.
  uint32_t seed = 1;
};

class Fleet {
 public:
  // Returns once every VF that has a slot is active and in its groups.
  explicit Fleet(const FleetOptions& options);
  ~Fleet();

  void run_for(Duration duration);
  // Tests `condition` every 100 ms. Returns the time that it took, or nothing at `timeout`.
  std::optional<Duration> run_until(const std::function<bool()>& condition, Duration timeout);

  // These three return immediately. During a stall, requests are queued and not served.
  void stall_sa(Duration duration);
  // Requests are lost for `downtime`, and so are all records.
  void restart_sm(Duration downtime);
  void set_loss_rate(double rate) { loss_rate_ = rate; }

  // On each host with a router, one process queries the paths to `peer_count` others in turn, as
  // RDMA-CM does: as the first VF, or directly. Returns the time until the last has finished.
  Duration launch_job(size_t peer_count, bool is_direct);

  // Whether the SA has every alias and membership, and every router has found that.
  bool is_converged() const;
  uint64_t get_request_count() const { return request_count_; }  // With those that were lost.
  Duration get_sa_cpu_time() const { return sa_cpu_time_; }
  // The number of times that an active VF has become inactive.
  size_t get_deactivation_count() const { return deactivation_count_; }

 private:
  class Host;
  struct Request {
    size_t host;
    Mad mad;
    Time arrival_time;
  };
  struct Event {
    Time time;
    uint64_t sequence;
    mutable std::move_only_function<void()> action;

    bool operator<(const Event& other) const {
      return std::tie(time, sequence) > std::tie(other.time, other.sequence);
    }
  };

  void schedule(Time time, std::move_only_function<void()> action);
  Duration draw_duration(Duration limit);
  bool draw_loss();
  void submit_request(size_t host, const Mad& mad);
  void serve_next_request();

  const FleetOptions options_;
  std::mt19937 random_;
  Time now_{1h};
  std::priority_queue<Event> events_;
  uint64_t event_count_ = 0;
  std::vector<std::unique_ptr<Host>> hosts_;

  ModelSa sa_;
  std::deque<Request> queue_;
  bool is_serving_ = false;  // serve_next_request() is scheduled.
  Duration last_queue_delay_{};
  Time stall_end_time_, downtime_end_time_;
  double loss_rate_ = 0;
  uint64_t request_count_ = 0;
  Duration sa_cpu_time_{};
  size_t deactivation_count_ = 0;
};

}  // namespace madtun::fleet
