#include "guest/rdmacm/ucma/sa_requests.hpp"

#include <cerrno>
#include <ranges>

#include "mad/sa.hpp"

namespace madtun::rdmacm {
namespace {

// With a shorter maximum for the first attempt, setting its timer would wake the background thread.
constexpr Duration kMinAttemptTimeout = 20ms, kMaxFirstAttemptTimeout = 1s, kMaxAttemptTimeout = 4s;

}  // namespace

SaRequests::Request::Request(SaRequests& parent, Duration first_timeout)
    : Timer(parent.timers_), owner(parent), attempt_timeouts(first_timeout, kMaxAttemptTimeout) {}

uint32_t SaRequests::send(const Mad& mad, Duration timeout, Time deadline, Callback callback) {
  while (requests_.contains(++last_request_id_)) {
  }
  const Duration first_timeout =
      std::clamp(timeout / 2, kMinAttemptTimeout, kMaxFirstAttemptTimeout);
  Request& request = requests_.try_emplace(last_request_id_, *this, first_timeout).first->second;
  request.mad = mad;
  request.mad.header().tid = Tid(last_request_id_);
  request.deadline = deadline;
  request.callback = std::move(callback);
  transmit(request);
  return last_request_id_;
}

void SaRequests::transmit(Request& request) {
  const bool is_first = request.attempt_timeouts.get_last_delay() == Duration::zero();
  const Duration timeout =
      request.attempt_timeouts.next_delay(is_first ? 0 : host_.generate_random());
  request.set(std::min(vf_.get_time() + timeout, request.deadline));
  const Port& port = vf_.get_port();
  if (!port.is_active()) return;
  vf_.send({.address = {.peer = {.lid = port.sm_lid, .qp = kGsiQp, .sl = port.sm_sl}},
            .timeout = std::chrono::ceil<Milliseconds>(timeout),
            .mad = request.mad});
}

void SaRequests::retransmit_all() {
  for (Request& request : std::views::values(requests_)) {
    request.attempt_timeouts.reset();
    transmit(request);
  }
}

void SaRequests::on_timeout(Request& request) {
  if (vf_.get_time() < request.deadline) return transmit(request);
  complete(request, std::unexpected(ETIMEDOUT));
}

void SaRequests::complete(Request& request, const Result& result) {
  Callback callback = std::move(request.callback);
  requests_.erase(get_low_half(request.mad.header().tid));
  callback(result);
}

void SaRequests::on_response(const Mad& response) {
  const MadHeader& header = response.header();
  const auto it = requests_.find(get_low_half(header.tid));
  if (it == requests_.end() || !header.is_response()) return;
  Request& request = it->second;
  if (header.attr_id != request.mad.header().attr_id) return;
  const Status status = header.get_status_code();
  if (status == Status::ok) return complete(request, response);
  if (status != Status::busy)
    return complete(request, std::unexpected(status == Status::sa_no_resources ? ENOMEM : EINVAL));
  request.attempt_timeouts.reset();
  const Duration delay = request.busy_delays.next_delay(host_.generate_random());
  request.set(std::min(vf_.get_time() + delay, request.deadline));
}

}  // namespace madtun::rdmacm
