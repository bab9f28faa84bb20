// The guests' listeners, which determine the recipient of an inbound request.
//
// A method is registered with the kernel only while a guest listens for it, so the host receives
// all other MADs. A VF has at most kMaxPerVf listeners, and a listener is removed with its process.
#pragma once

#include <map>

#include "demux/context.hpp"
#include "demux/routed_mad.hpp"

namespace madtun {

struct Recipient {
  Verdict verdict;
  Vf* vf = nullptr;  // May be set even if the verdict is a failure.
  AttachmentId attachment{};
};

class Listeners {
 public:
  static constexpr size_t kMaxPerVf = 16;

  explicit Listeners(const Context& context) : context_(context) {}

  Reason add(Vf& vf, const Listener& listener);
  void remove(Vf& vf, const Listener& listener);

  // Whether `request` is addressed to this port, and the kernel would deliver it to this router.
  bool is_loopback_request(const Route& route, const Mad& request) const;

  // Returns the owner of the destination GID. If `in` has no GRH, returns the only VF that has its
  // P_Key and a listener for it.
  Recipient find_recipient(const Inbound& in) const;
  // For a request with no GRH. It is ambiguous if several VFs of its partition are listening.
  Recipient find_only_recipient(const Inbound& in,
                                const std::function<bool(const Vf&)>& is_listening) const;
  // Checks that `vf` is usable, is a member of the partition, and has a listener for `in`.
  static Recipient check_recipient(Vf& vf, const Inbound& in);
  // Returns the verdict for a request whose destination GID belongs to no VF.
  static Recipient reject_unknown_gid(const Inbound& in);

 private:
  void adjust_listener_counts(const Registration& registration, int delta);
  bool has_oui_slot(const Vf& vf, const AgentKey& agent_key) const;
  bool update_registration(const AgentKey& agent_key);

  const Context& context_;
  std::map<AgentKey, Methods> registered_methods_;
  std::map<AgentKey, std::array<int, 128>> listener_counts_;
};

// False for the CM and SA classes, whose agents the service registers independently of listeners.
bool needs_agent_registration(const AgentKey& agent_key);

bool is_addressed_to_port(const Context& context, const Peer& peer);

}  // namespace madtun
