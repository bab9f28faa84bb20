#include "demux/sa/client/trust_detector.hpp"

#include "demux/sa/client/sa_client.hpp"
#include "mad/sa_records.hpp"

namespace madtun {
namespace {

constexpr Duration kComparisonRetryDelay = 1s;
// A timeout may be due to packet loss, so a new result that depends on one is verified early.
constexpr Duration kVerificationDelay = 10s;

}  // namespace

bool is_allowed_untrusted(const Mad& request) {
  const MadHeader& header = request.header();
  const bool is_get = header.method == UMAD_METHOD_GET;
  const auto& path = request.view<SaMad<PathRecord>>();
  switch (header.attr_id) {
    case McMemberRecord::kAttribute:
    case ServiceRecord::kAttribute:
      return is_get || is_sa_write(header);
    case PathRecord::kAttribute:
      return is_get || (has_source(path) && has_destination(path));
    case UMAD_ATTR_CLASS_PORT_INFO:
      return is_get;
    case InformInfo::kAttribute:
    case GuidInfoRecord::kAttribute:  // If the administrator allows it.
      return is_sa_write(header);
    default:
      return false;
  }
}

void TrustDetector::publish_trust() {
  if (trust_ != context_.sa_trust) on_change_(trust_);
}

void TrustDetector::schedule_check(Time time) {
  next_check_time_ = std::min(next_check_time_, time);
  check_scheduled_.notify_all();
}

void TrustDetector::request_ping() {
  is_ping_requested_ = true;
  check_scheduled_.notify_all();
}

Task<> TrustDetector::wait_for_ping_response() {
  request_ping();
  co_await ping_succeeded_.wait();
}

Task<std::optional<SaTrust>> TrustDetector::detect_trust(Time deadline) {
  request_check();
  const bool has_completed = co_await check_completed_.wait(deadline);
  co_return has_completed ? std::optional(trust_) : std::nullopt;
}

void TrustDetector::mark_not_hardened() {
  // kImmediately publishes the result before the Task that awaits the response resumes.
  if (std::exchange(trust_.is_hardened, false) != false) schedule_wakeup(kImmediately);
}

void TrustDetector::on_port_changed(PortChange change) {
  if (sm_key_ != context_.policy.sm_key) {
    sm_key_ = context_.policy.sm_key;
    trust_.key = sm_key_ != 0 ? SaTrust::Key::unverified : SaTrust::Key::none;
    schedule_wakeup(kImmediately);
  } else if (change != PortChange::sm) {
    return;
  }
  ping_task_ = {};
  comparison_task_ = {};
  if (needs_periodic_checks()) request_check();
  if (context_.has_sa()) (ping_task_ = run_pings()).start();
}

Future<std::optional<Mad>> TrustDetector::send_ping(Duration min_timeout) {
  return client_.send_request(
      make_class_port_info_request(), VfId::none,
      {.sm_key = 0, .retry_count = 0, .min_timeout = std::chrono::ceil<Milliseconds>(min_timeout)});
}

Task<> TrustDetector::run_pings() {
  for (;;) {
    while (!is_ping_requested_ && context_.now < next_check_time_)
      co_await check_scheduled_.wait(next_check_time_);
    is_ping_requested_ = true;  // Until it succeeds, even if this Task is restarted.
    ExponentialBackoff backoff(2 * SaClient::kFirstTimeout, kMaxPingTimeout);
    Time send_time;
    for (std::optional<Mad> response; !response;) {
      send_time = context_.now;
      response = co_await send_ping(backoff.next_delay(context_.delegate.generate_random()));
    }
    is_ping_requested_ = false;
    last_ping_send_time_ = send_time;
    ping_succeeded_.notify_all();
    const bool is_check_due = next_check_time_ <= context_.now;
    if (is_check_due) next_check_time_ = kNever;
    if ((is_check_due || client_.has_overdue_request()) && !comparison_task_.is_running())
      (comparison_task_ = compare_responses()).start();
  }
}

Task<> TrustDetector::compare_responses() {
  const Mad port_query = make_sa_request(UMAD_METHOD_GET, PortInfoRecord::kLid,
                                         PortInfoRecord{.lid = context_.port.lid});
  auto untrusted_request = client_.send_request(port_query, VfId::none, {.sm_key = 0});
  std::optional<Future<std::optional<Mad>>> keyed_request;
  if (sm_key_ != 0) {
    keyed_request =
        client_.send_request(make_class_port_info_request(), VfId::none, {.sm_key = sm_key_});
  }
  auto ping = send_ping();

  const bool is_hardened = !co_await untrusted_request;
  SaTrust::Key key = SaTrust::Key::none;
  if (keyed_request) {
    const auto response = co_await *keyed_request;
    key = response ? SaTrust::Key::accepted : SaTrust::Key::rejected;
  }
  if (const auto response = co_await ping; !response) {
    co_return schedule_check(context_.get_jittered_time(kComparisonRetryDelay));
  }

  const SaTrust old_trust = std::exchange(trust_, {key, is_hardened});
  const bool needs_verification =
      trust_ != old_trust && (is_hardened || key == SaTrust::Key::rejected);
  const bool is_stable = key == SaTrust::Key::accepted && context_.has_sm_events();
  const Duration interval = needs_verification ? kVerificationDelay
                            : is_stable        ? kKeyedCheckInterval
                                               : kCheckInterval;
  if (needs_periodic_checks()) schedule_check(context_.get_jittered_time(interval));
  publish_trust();
  check_completed_.notify_all();
}

}  // namespace madtun
