// Tests the adapter's and the SM's support for alias GUIDs, for `madtun doctor --probe`.
//
// It runs the TrustDetector, registers a temporary alias, waits for it to appear in the adapter's
// GID table, and sends the SA a ClassPortInfo Get with that alias as the source in a GRH. The SA
// responds to the same GID, so only an adapter that has the alias accepts the response. If the GUID
// table is full, a VF's alias is used instead.
//
// Each step has a timeout, and none depends on the client that started the probe. Before the alias
// is registered it is stored as one to release, so that the next start releases it after a kill.
#pragma once

#include "demux/sa/aliases/alias_reconciler.hpp"

namespace madtun {

// The fields of a step that was not reached keep their default values.
struct ProbeResult {
  enum class Grh : uint8_t {
    not_tested,
    no_path,
    timed_out,
    response_without_grh,
    response_with_grh
  };

  bool is_running = false;
  std::optional<SaTrust> trust;  // Empty if the SA did not respond.
  size_t slot_count = 0;         // Zero if the GUID table could not be read.
  size_t free_slot_count = 0;
  InactiveReason alias_error = InactiveReason::registering;
  bool uses_vf_alias = false;         // A VF's alias was used instead of the temporary one.
  std::optional<bool> is_in_adapter;  // Empty if the adapter's GID table could not be read.
  Grh grh = Grh::not_tested;
  bool is_released = true;
};

class AdapterProbe : public Component {
 public:
  AdapterProbe(const Context& context, SaClient& client, TrustDetector& trust_detector,
               AliasAllocator& allocator, const AliasReconciler& reconciler)
      : Component(context),
        client_(client),
        trust_detector_(trust_detector),
        allocator_(allocator),
        reconciler_(reconciler) {}

  // Does nothing while a probe is running, or on a port that has no SA.
  void start_probe();
  // Call for each response to an internal request, since SaClient does not return its GRH.
  void on_internal_response(const Inbound& inbound);
  const ProbeResult& get_result() const { return result_; }

  void on_port_changed(PortChange /*change*/) override { port_changed_.notify_all(); }

 private:
  Task<> run_probe();
  // Returns the alias to test, or zero if there is none.
  Task<Guid> wait_for_registration();
  Task<> test_alias(Guid alias);
  Task<bool> wait_until(std::move_only_function<bool()> predicate);

  SaClient& client_;
  TrustDetector& trust_detector_;
  AliasAllocator& allocator_;
  const AliasReconciler& reconciler_;
  ProbeResult result_;
  Gid tested_gid_;
  Condition port_changed_{context_.timers};
  Task<> task_;
};

}  // namespace madtun
