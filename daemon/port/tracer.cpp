#include "daemon/port/tracer.hpp"

#include <poll.h>
#include <sys/socket.h>

#include "os/async_closer.hpp"
#include "os/thread.hpp"

namespace madtun {

Tracer::Tracer(const std::string& runtime_dir, size_t max_size) : file_(runtime_dir, max_size) {}

Tracer::~Tracer() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  wakeup_.raise();
  thread_.join();
}

HistoryReader Tracer::get_reader() const {
  if (!is_enabled())
    throw Failure(Failure::kFailed, "madtund records nothing, because history_mib is 0");
  return HistoryReader(file_.get_blocks().first(file_.get_usable_count()));
}

std::weak_ptr<TraceSession> Tracer::start_session(const ControlConnectionPtr& client,
                                                  TraceSession::Options options) {
  std::ignore = get_reader();
  const bool is_live = !options.request.past;
  if (is_live && !index_) index_ = std::make_shared<LiveIndex>(writer_.get_last_sequence());
  RunningSession running;
  if (is_live && options.request.payload) {
    running.payload_token = payload_token_.lock();
    if (!running.payload_token) payload_token_ = running.payload_token = std::make_shared<char>();
  }
  running.session =
      std::make_shared<TraceSession>(client, std::move(options), is_live ? index_ : nullptr);
  if (!thread_.joinable()) thread_ = start_thread("trace", [this] { run_sessions(); });
  {
    const std::scoped_lock lock(mutex_);
    new_sessions_.push_back(running);
  }
  wakeup_.raise();
  return running.session;
}

void Tracer::run_sessions() {
  using enum TraceSession::State;
  std::vector<RunningSession> sessions;
  std::vector<pollfd> descriptors;
  RateLimiter owners_limiter{TraceSession::kOwnerBurst};
  AsyncCloser closer;
  for (bool is_stopping = false;;) {
    wakeup_.clear();
    {
      const std::scoped_lock lock(mutex_);
      sessions.append_range(std::exchange(new_sessions_, {}));
      is_stopping = is_stopping_;
    }
    descriptors = {{wakeup_.get_fd(), POLLIN, 0}};
    bool is_busy = false;
    std::erase_if(sessions, [&](const RunningSession& running) {
      TraceSession& session = *running.session;
      const TraceSession::State state = session.advance(get_reader(), owners_limiter);
      is_busy |= state == busy;
      if (state == blocked) descriptors.push_back({session.get_fd(), POLLOUT, 0});
      if (state != finished) return false;
      shutdown(session.get_fd(), SHUT_RDWR);
      closer.close(session.release_socket());
      return true;
    });
    if (is_busy) continue;
    if (is_stopping) return;
    poll(descriptors.data(), descriptors.size(),
         sessions.empty() ? -1 : static_cast<int>(kPollInterval / 1ms));
  }
}

}  // namespace madtun
