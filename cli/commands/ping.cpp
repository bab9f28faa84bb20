#include <poll.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <random>

#include "cli/command.hpp"
#include "tunnel/guest_end.hpp"

namespace madtun {

struct RoundTrips {
  double min = 0, avg = 0, max = 0, mdev = 0;
  MADTUN_FIELDS(min, avg, max, mdev)
};

struct PingSummary {
  std::string vf;
  uint64_t size = 0, sent = 0, received = 0, corrupt = 0, lost = 0;
  std::optional<RoundTrips> rtt_ms;
  MADTUN_FIELDS(vf, size, sent, received, corrupt, lost, rtt_ms)
};

namespace {

// This is well below the backlog at which the service stops echoing.
constexpr size_t kMaxBytesInFlight = size_t{512} << 10;

struct PingOptions {
  std::string vf;
  uint64_t count;
  size_t size;
  Duration interval;
  Duration timeout;
  bool prints_lines;
};

// Returns the sequence number, followed by pseudorandom bytes seeded with it.
std::vector<uint8_t> make_payload(uint64_t sequence, size_t size) {
  std::vector<uint8_t> payload(size);
  std::minstd_rand pattern(sequence);
  for (uint8_t& byte : payload) byte = static_cast<uint8_t>(pattern());
  std::ranges::copy(to_bytes(Be64(sequence)), payload.begin());
  return payload;
}

class Ping {
 public:
  Ping(PingOptions options, GuestEnd& guest_end)
      : options_(std::move(options)), guest_end_(guest_end) {}

  // Runs until every message has a response or has timed out, or until SIGINT.
  void run() {
    const Fd interrupt = catch_signals({SIGINT});
    for (Endpoint& endpoint = guest_end_.get_endpoint();;) {
      endpoint.poll([this](Fragment::Kind kind, const GuestPacket& packet) {
        if (kind == Fragment::Kind::echo) handle_echo(packet.mad.bytes());
      });
      const Time now = Clock::now();
      while (now >= get_timeout_deadline()) in_flight_.erase(in_flight_.begin());
      while (now >= get_next_send_time()) send_echo(now);
      endpoint.flush();
      if (sent_count_ == options_.count && in_flight_.empty()) return;

      const Time deadline =
          std::min({get_next_send_time(), get_timeout_deadline(), guest_end_.get_next_deadline()});
      std::array<pollfd, 2> fds{{{guest_end_.get_fd(), POLLIN, 0}, {interrupt.get(), POLLIN, 0}}};
      poll(fds.data(), fds.size(), endpoint.arm() ? to_poll_timeout(deadline) : 0);
      if (fds[1].revents != 0) {
        sent_count_ -= in_flight_.size();  // Messages in flight do not count as lost.
        return;
      }
      guest_end_.on_readable();
    }
  }

  PingSummary get_summary() const {
    PingSummary summary{options_.vf,     options_.size,  sent_count_,
                        received_count_, corrupt_count_, sent_count_ - received_count_};
    if (received_count_ == 0) return summary;
    const auto count = static_cast<double>(received_count_);
    const double mean = sum_ / count, variance = sum_of_squares_ / count - mean * mean;
    summary.rtt_ms = RoundTrips{min_rtt_ms_, mean, max_rtt_ms_, std::sqrt(std::max(variance, 0.0))};
    return summary;
  }

 private:
  Time get_timeout_deadline() const {
    return in_flight_.empty() ? kNever : in_flight_.begin()->second + options_.timeout;
  }

  Time get_next_send_time() const {
    const bool has_capacity =
        in_flight_.size() * (options_.size + sizeof(Fragment)) < kMaxBytesInFlight;
    return sent_count_ < options_.count && has_capacity ? next_send_ : kNever;
  }

  void send_echo(Time now) {
    const Mad message(make_payload(++sent_count_, options_.size));
    in_flight_[sent_count_] = Clock::now();
    guest_end_.get_endpoint().post(Fragment::Kind::echo, {}, 0ms, message);
    next_send_ = now + options_.interval;
  }

  void handle_echo(Bytes echo) {
    const Time now = Clock::now();
    const Be64* const number = view_as<Be64>(echo);
    const uint64_t sequence = number != nullptr ? uint64_t{*number} : 0;
    if (!std::ranges::equal(echo, make_payload(sequence, options_.size))) {
      ++corrupt_count_;
      if (options_.prints_lines)
        std::println("{} bytes from {}: corrupt", echo.size(), options_.vf);
      return;
    }
    const auto request = in_flight_.extract(sequence);
    if (!request || now >= request.mapped() + options_.timeout) return;  // It counts as lost.
    const double ms = std::chrono::duration<double, std::milli>(now - request.mapped()).count();
    min_rtt_ms_ = received_count_++ == 0 ? ms : std::min(min_rtt_ms_, ms);
    max_rtt_ms_ = std::max(max_rtt_ms_, ms);
    sum_ += ms;
    sum_of_squares_ += ms * ms;
    if (!options_.prints_lines) return;
    std::println("{} bytes from {}: seq={} time={:.3f} ms", echo.size(), options_.vf, sequence, ms);
    std::fflush(stdout);
  }

  PingOptions options_;
  GuestEnd& guest_end_;
  std::map<uint64_t, Time> in_flight_;
  Time next_send_;
  uint64_t sent_count_ = 0, received_count_ = 0, corrupt_count_ = 0;
  double min_rtt_ms_ = 0, max_rtt_ms_ = 0, sum_ = 0, sum_of_squares_ = 0;
};

void print_summary(const PingSummary& summary) {
  const auto lost = static_cast<double>(summary.lost), sent = static_cast<double>(summary.sent);
  std::println("\n{} sent, {} received, {} corrupt, {:.3g}% loss", summary.sent, summary.received,
               summary.corrupt, summary.lost == 0 ? 0 : 100 * lost / sent);
  if (!summary.rtt_ms) return;
  const auto [min, avg, max, mdev] = *summary.rtt_ms;
  std::println("rtt min/avg/max/mdev = {:.3f}/{:.3f}/{:.3f}/{:.3f} ms", min, avg, max, mdev);
}

TransportKind get_transport(const Invocation& invocation) {
  if (!invocation.has_option("transport")) return get_transport_from_environment();
  try {
    return parse_transport_kind(invocation.get_text("transport"), "--transport");
  } catch (const TunnelError& error) {
    throw UsageError(error.what());
  }
}

}  // namespace

int run_ping(const Invocation& invocation) {
  const PingOptions options{.vf = invocation.operands.front(),
                            .count = invocation.get_value("count"),
                            .size = invocation.get_value("size"),
                            .interval = invocation.get_value<Duration>("interval"),
                            .timeout = invocation.get_value<Duration>("timeout"),
                            .prints_lines = !invocation.has_option("json")};
  const TransportKind transport = get_transport(invocation);
  const VfDetails vf = invocation.get_running_vf();
  GuestEnd guest_end(*vf.socket, transport);
  warn_unless_active(vf);
  guest_end.wait_until_ready(Clock::now() + std::max<Duration>(options.timeout, 5s));

  Ping ping(options, guest_end);
  bool was_disconnected = false;
  try {
    ping.run();
  } catch (const TunnelError& error) {
    std::println(stderr, "madtun: {}", error.what());
    was_disconnected = true;
  }
  const PingSummary summary = ping.get_summary();
  if (!invocation.print_json_if_requested(summary)) print_summary(summary);
  return summary.lost == 0 && summary.corrupt == 0 && !was_disconnected ? 0 : 1;
}

}  // namespace madtun
