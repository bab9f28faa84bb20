#include "demux/cm/steering_probe.hpp"

#include <algorithm>
#include <utility>
#include <vector>

namespace madtun {
namespace {

constexpr int kSteeringProbeAttempts = 5;
constexpr Duration kSteeringProbeTimeout = 1s;

}  // namespace

void SteeringProbe::start_probe(bool is_cm_shared) {
  if (task_.is_running()) return;
  result_ = is_cm_shared ? SteeringProbeResult::no_route : SteeringProbeResult::not_tested;
  const std::optional<Route> route = is_cm_shared ? find_route() : std::nullopt;
  if (!route) return;
  result_ = SteeringProbeResult::running;
  (task_ = run_probe(*route)).start();
}

bool SteeringProbe::consume_message(const Inbound& inbound) {
  const auto& ids = inbound.mad.view<CmIds>();
  if (!nonce_ || ids.local_comm_id != nonce_ || ids.header.attr_id != UMAD_CM_ATTR_REJ ||
      inbound.route.is_loopback) {
    return false;
  }
  nonce_ = {};
  received_.notify_all();
  return true;
}

std::optional<GidEntry> SteeringProbe::find_vf_address() const {
  const std::vector<GidEntry>& gids = context_.port.gids;
  const auto it = std::ranges::find_if(gids, [&](const GidEntry& entry) {
    return context_.vfs.find_by_gid(entry.gid) != nullptr &&
           !std::ranges::contains(context_.port.host_addresses, entry.gid);
  });
  return it != gids.end() ? std::optional(*it) : std::nullopt;
}

// Two limited members cannot communicate, even if they are one port.
std::optional<Route> SteeringProbe::find_route() const {
  const Port& port = context_.port;
  const auto pkey = std::ranges::find_if(port.pkeys, [](Pkey key) { return key && key.is_full(); });
  if (!port.is_active() || pkey == port.pkeys.end()) return std::nullopt;
  Route route{.peer = {.qp = kGsiQp, .hop_limit = 1}, .pkey = *pkey};
  if (!port.is_roce()) {
    route.peer.lid = port.lid;
    if (port.grh_required) route.local.gid = port.make_gid(port.guid);
  } else {
    // The first entries are link-local, and exist even if the interface lacks that address.
    const auto last = std::ranges::find_last_if(port.gids, [](auto& it) { return bool{it.gid}; });
    if (last.empty()) return std::nullopt;
    route.local = find_vf_address().value_or(last.front());
  }
  route.peer.gid = route.local.gid;
  route.peer.has_grh = route.local.gid ? 1 : 0;
  return route;
}

Task<> SteeringProbe::run_probe(Route route) {
  const bool has_address_rule = context_.port.is_roce() && find_vf_address();
  bool has_passed = co_await test_rule(route, true);
  if (has_passed && has_address_rule) has_passed = co_await test_rule(route, false);
  result_ = has_passed ? SteeringProbeResult::passed : SteeringProbeResult::timed_out;
}

Task<bool> SteeringProbe::test_rule(Route route, bool has_recipient_id) {
  nonce_ = CommId(context_.delegate.generate_random() | 1);
  for (int attempt = 0; nonce_ && attempt < kSteeringProbeAttempts; ++attempt) {
    const CommId recipient_id = has_recipient_id ? rules_.allocate_wire_id() : CommId();
    Mad rej = make_cm_rej(nonce_, recipient_id, CmRej::kOfOther, CmRej::kByConsumer);
    rej.header().tid = Tid(context_.delegate.generate_random());
    delivery_.send_internal(route, rej);
    co_await received_.wait_until([this] { return !nonce_; }, context_.now + kSteeringProbeTimeout);
    if (recipient_id) rules_.release_wire_id(recipient_id);
  }
  co_return !std::exchange(nonce_, {});
}

}  // namespace madtun
