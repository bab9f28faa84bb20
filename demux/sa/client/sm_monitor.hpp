// Tracks whether the SM responds, from the results of the requests that are sent through it.
#pragma once

#include <expected>

#include "demux/sa/client/sa_client.hpp"

namespace madtun {

enum class SaTimeout : uint8_t {
  sm_silent,        // The SM does not respond, or was still absent when the request was sent.
  request_ignored,  // The SA responds to other requests.
};
using SaResponse = std::expected<Mad, SaTimeout>;

class SmMonitor : public Component {
 public:
  // `on_change` is called when is_sm_silent() has changed.
  SmMonitor(const Context& context, SaClient& client, TrustDetector& trust_detector,
            std::move_only_function<void()> on_change)
      : Component(context),
        client_(client),
        trust_detector_(trust_detector),
        on_change_(std::move(on_change)) {}

  // While the SM is silent, it first waits until the SM responds to a ping.
  Task<SaResponse> send_request(Mad request);
  // Queries a path from `source`, a GUID of this port, to the SM. The value is whether there is one
  // that starts at this port: after an SM restart, another port may have registered `source`.
  Task<std::expected<bool, SaTimeout>> check_path_to_sm(Guid source);

  bool is_sm_silent() const { return is_sm_silent_; }
  // Whether the last response to check_path_to_sm() since the SM changed had a path.
  bool has_path_to_sm() const { return bool{sm_gid_}; }

  // Incremented on each sign of an SM restart: a lost request, a lost alias or a change of SM.
  uint64_t get_outage_count() const { return outage_count_; }
  Time get_last_silent_time() const { return last_silent_time_; }

  void on_port_changed(PortChange change) override {
    if (change == PortChange::sm) ++outage_count_;
    if (change == PortChange::sm || change == PortChange::sa_trust) sm_gid_ = {};
  }

 private:
  SaClient& client_;
  TrustDetector& trust_detector_;
  std::move_only_function<void()> on_change_;
  Gid sm_gid_;  // Zero while unknown.
  bool is_sm_silent_ = false;
  Time last_silent_time_ = Time::min();
  uint64_t outage_count_ = 0;
};

}  // namespace madtun
