// The base class of every stateful component of the router. The router notifies all components of
// each change through the same methods, and a component overrides only those that it needs.
#pragma once

#include <algorithm>

#include "demux/context.hpp"
#include "demux/persistent_state.hpp"

namespace madtun {

enum class PortChange : uint8_t {
  policy,       // The configuration was applied.
  attributes,   // The port was read again: its state, its LID or its tables may differ.
  aliases,      // The SA's table of the port's GUIDs has changed.
  sm,           // The SM may have changed, or may have lost the port's registrations.
  sa_trust,     // SaTrust::has_key() or SaTrust::is_restricted() has changed.
  wire,         // The wire has failed or recovered, so methods must be registered again.
  wire_closed,  // No response or timeout will arrive for the outstanding requests.
};

class Component {
 public:
  explicit Component(const Context& context) : context_(context) {}
  Component(const Component&) = delete;
  Component& operator=(const Component&) = delete;
  virtual ~Component() = default;

  // Called when a VF is added, when its policy changes, and when its derived state changes.
  // `old_policy` differs from `vf.policy` only for a policy change.
  virtual void on_vf_changed(const VfPolicy& /*old_policy*/, Vf& /*vf*/) {}
  virtual void on_vf_removed(Vf& /*vf*/) {}
  virtual void on_port_changed(PortChange /*change*/) {}
  // Called when the service stops. No response will be received for a request sent from here.
  virtual void on_stop() {}

  virtual void save(PersistentState& /*state*/) const {}
  // Called once, after the first VFs are created and before on_vf_changed() is called for them.
  virtual void restore(const PersistentState& /*state*/) {}

 protected:
  // Schedules on_deadline() for `time` at the latest. It never runs inside another component's
  // call.
  void schedule_wakeup(Time time) { timer_.set_if_earlier(time); }
  virtual void on_deadline() {}

  const Context& context_;

 private:
  CallbackTimer timer_{context_.timers, [this] { on_deadline(); }};
};

}  // namespace madtun
