#include "demux/sa/client/sm_monitor.hpp"

#include "mad/sa_records.hpp"

namespace madtun {

Task<SaResponse> SmMonitor::send_request(Mad request) {
  if (is_sm_silent_) co_await trust_detector_.wait_for_ping_response();
  const Time min_ping_time = context_.now + client_.get_first_timeout() / 2;
  const Time retransmission_time = context_.now + client_.get_first_timeout();
  std::optional<Mad> response = co_await client_.send_request(request);
  const bool was_silent = is_sm_silent_;
  is_sm_silent_ = !response && !trust_detector_.has_ping_response_since(min_ping_time);
  if (is_sm_silent_ || was_silent || (response && context_.now >= retransmission_time))
    ++outage_count_;
  if (is_sm_silent_ || was_silent) last_silent_time_ = context_.now;
  if (is_sm_silent_ != was_silent) on_change_();
  if (response) co_return std::move(*response);
  co_return std::unexpected(is_sm_silent_ || was_silent ? SaTimeout::sm_silent
                                                        : SaTimeout::request_ignored);
}

Task<std::expected<bool, SaTimeout>> SmMonitor::check_path_to_sm(Guid source) {
  // A LID costs the SA a search, so later queries use the SM's GID from the first response.
  const uint64_t comp_mask = PathRecord::kSgid | (sm_gid_ ? PathRecord::kDgid : PathRecord::kDlid);
  const Port& port = context_.port;
  const PathRecord path{.dgid = sm_gid_, .sgid = port.make_gid(source), .dlid = port.sm_lid};
  const SaResponse response =
      co_await send_request(make_sa_request(UMAD_METHOD_GET, comp_mask, path));
  if (!response) co_return std::unexpected(response.error());
  const PathRecord& result = response->view<SaMad<PathRecord>>().record;
  const bool has_path =
      response->header().get_status_code() == Status::ok && port.has_lid(result.slid);
  if (!has_path && has_path_to_sm()) ++outage_count_;
  sm_gid_ = has_path ? result.dgid : Gid();
  co_return has_path;
}

}  // namespace madtun
