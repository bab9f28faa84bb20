#include "demux/cm/teardown_sender.hpp"

#include <algorithm>

namespace madtun {

void TeardownSender::send(const Connection& connection, const Mad& message) {
  if (Vf* const vf = context_.vfs.find(connection.vf)) vf->charge_rate(context_.now);
  delivery_.send_internal(connection.route, message, connection.vf, connection.wire_id);
}

void TeardownSender::schedule_retries(const Vf& vf, const Connection& connection,
                                      const Mad& message) {
  const auto entry = teardowns_.try_emplace(connection.wire_id, *this, vf, connection, message);
  entry.first->second.set(context_.now + kRetryInterval);
}

bool TeardownSender::acknowledge(const Inbound& in) {
  constexpr uint16_t kFinalMessages[] = {UMAD_CM_ATTR_DREP, UMAD_CM_ATTR_DREQ, UMAD_CM_ATTR_REJ};
  const auto& ids = in.mad.view<CmIds>();
  const auto it = teardowns_.find(ids.remote_comm_id);
  if (it == teardowns_.end() ||
      !std::ranges::contains(kFinalMessages, uint16_t{ids.header.attr_id}))
    return false;
  const Connection& connection = it->second.connection;
  if (!connection.matches_route(in.route)) return false;
  if (connection.peer_id && ids.local_comm_id != connection.peer_id) return false;
  if (ids.header.attr_id == UMAD_CM_ATTR_DREQ) {
    it->second.is_retransmitted = false;
  } else {
    finish(it->second);
  }
  return true;
}

void TeardownSender::retransmit(Teardown& teardown) {
  // The last retransmission also has an interval for its DREP.
  if (teardown.remaining_retry_count-- == 0) return finish(teardown);
  teardown.set(context_.now + kRetryInterval);
  if (teardown.is_retransmitted) send(teardown.connection, teardown.message);
}

void TeardownSender::finish(Teardown& teardown) {
  const auto node = teardowns_.extract(teardown.connection.wire_id);
  on_finished_(node.mapped().connection);
}

}  // namespace madtun
