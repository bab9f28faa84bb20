#include "sqp/send_workers.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <mutex>

#include "os/fd.hpp"
#include "os/thread.hpp"
#include "sqp/umad_file.hpp"

namespace madtun {
namespace {

// How long a worker runs after its last request has timed out. This also lets the kernel finish an
// RMPP transfer, which closing the descriptor would abort.
constexpr Duration kLinger = 5s;

struct QueuedMad {
  WireAddress address;
  Mad mad;
  Milliseconds timeout;
};

struct SendWorker {
  uint32_t sender = 0;
  // It is shared, so that it can be raised after the mutex is released. The worker would otherwise
  // wake only to block on the mutex.
  std::shared_ptr<const EventFd> has_work = std::make_shared<EventFd>();
  std::deque<QueuedMad> queue;
  size_t queued_bytes = 0;
};

// Waits for a worker's two descriptors. `has_work` is edge-triggered, so it is never read.
class WorkerPoller {
 public:
  WorkerPoller(const EventFd& has_work, const UmadFile& file) {
    add(has_work.get_fd(), {EPOLLIN | EPOLLET, {.u32 = kWorkTag}});
    add(file.get_fd(), {EPOLLIN, {.u32 = kFileTag}});
  }

  // Returns true if the file is readable or has failed.
  bool wait_for_file(int timeout_ms) const {
    std::array<epoll_event, 2> events{};
    epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
    return events[0].data.u32 == kFileTag || events[1].data.u32 == kFileTag;
  }

 private:
  static constexpr uint32_t kWorkTag = 1, kFileTag = 2;

  void add(int fd, epoll_event event) const {
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) < 0) throw_errno("epoll_ctl");
  }

  Fd epoll_{epoll_create1(EPOLL_CLOEXEC), "epoll_create1"};
};

size_t get_queue_cost(const Mad& mad) { return std::max(mad.size(), kMadSize); }

}  // namespace

// The mutex is never held across a call that can block. Only its own thread removes a worker.
struct SendWorkers::SharedState {
  explicit SharedState(PortName port) : name(std::move(port)) {}

  void run(SendWorker& worker) {
    try {
      process_queue(worker);
    } catch (const std::runtime_error&) {
      // There is no descriptor, or no device. The sender's next MAD starts a new worker.
      const std::scoped_lock lock(mutex);
      for (QueuedMad& queued : worker.queue) report_send_failure(worker, std::move(queued));
      workers.erase(uint32_t{worker.sender});
    }
  }

  PortName get_port_name() {
    const std::scoped_lock lock(mutex);
    return name;
  }

  void process_queue(SendWorker& worker) {
    UmadFile file(get_port_name());
    const WorkerPoller poller(*worker.has_work, file);
    for (Time idle_deadline = Clock::now() + kLinger;;) {
      bool has_more = false;
      if (std::optional<QueuedMad> next = pop_next(worker, has_more)) {
        if (send(file, worker, *next)) {
          idle_deadline = std::max<Time>(idle_deadline, Clock::now() + next->timeout + kLinger);
        } else {
          fail_destination(worker, std::move(*next));
        }
      } else if (remove_if_idle(worker, idle_deadline)) {
        return;
      }
      if (!poller.wait_for_file(has_more ? 0 : to_poll_timeout(idle_deadline))) continue;
      for (WirePacket packet; file.receive(packet);) {
        const std::scoped_lock lock(mutex);
        push_received(std::exchange(packet, {}));
      }
    }
  }

  bool send(UmadFile& file, const SendWorker& worker, const QueuedMad& queued_mad) {
    if (!needs_listening_agent(queued_mad.mad)) {
      return file.send(queued_mad.address, queued_mad.mad, queued_mad.timeout);
    }
    if (!file.send_first_segment(queued_mad.address, queued_mad.mad)) return false;
    WirePacket response{
        .address = queued_mad.address, .unsent_by = worker.sender, .mad = queued_mad.mad};
    const std::scoped_lock lock(mutex);
    resolved.push_back(std::move(response));
    received_event.raise();
    return true;
  }

  // If this leaves `has_more` false, the next post() raises has_work.
  std::optional<QueuedMad> pop_next(SendWorker& worker, bool& has_more) {
    const std::scoped_lock lock(mutex);
    if (is_closed || worker.queue.empty()) return std::nullopt;
    QueuedMad next = std::move(worker.queue.front());
    worker.queue.pop_front();
    worker.queued_bytes -= get_queue_cost(next.mad);
    has_more = !worker.queue.empty();
    return next;
  }

  bool remove_if_idle(SendWorker& worker, Time idle_deadline) {
    const std::scoped_lock lock(mutex);
    if (!is_closed && (!worker.queue.empty() || Clock::now() < idle_deadline)) return false;
    workers.erase(uint32_t{worker.sender});
    return true;
  }

  // Queued MADs for the same neighbour fail too, since each would cost the worker another second.
  void fail_destination(SendWorker& worker, QueuedMad queued_mad) {
    const WireAddress address = queued_mad.address;
    const std::scoped_lock lock(mutex);
    report_send_failure(worker, std::move(queued_mad));
    for (QueuedMad& queued : std::exchange(worker.queue, {})) {
      if (queued.address.peer.gid == address.peer.gid &&
          queued.address.gid_index == address.gid_index) {
        worker.queued_bytes -= get_queue_cost(queued.mad);
        report_send_failure(worker, std::move(queued));
      } else {
        worker.queue.push_back(std::move(queued));
      }
    }
  }

  // The caller of this and of give_back() holds the mutex.
  void push_received(WirePacket packet) {
    if (received.empty()) received_event.raise();
    received.push_back(std::move(packet));
  }

  void report_send_failure(const SendWorker& worker, QueuedMad queued_mad) {
    push_received({.address = queued_mad.address,
                   .timed_out = queued_mad.timeout > 0ms,
                   .unsent_by = worker.sender,
                   .mad = std::move(queued_mad.mad)});
  }

  const EventFd received_event;
  std::mutex mutex;
  PortName name;
  std::map<uint32_t, SendWorker> workers;
  std::deque<WirePacket> received;
  std::deque<WirePacket> resolved;
  bool is_closed = false;
};

SendWorkers::SendWorkers(const PortName& name) : shared_(std::make_shared<SharedState>(name)) {}

SendWorkers::~SendWorkers() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->is_closed = true;
  for (const auto& [sender, worker] : shared_->workers) worker.has_work->raise();
}

void SendWorkers::set_port_name(const PortName& name) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->name = name;
}

bool SendWorkers::post(const WireAddress& address, const Mad& mad, Milliseconds timeout,
                       uint32_t sender) {
  std::unique_lock lock(shared_->mutex);
  if (!shared_->workers.contains(sender)) {
    try {
      SendWorker& new_worker = shared_->workers[sender];
      new_worker.sender = sender;
      start_thread("send-worker", [shared = shared_, &new_worker] {
        shared->run(new_worker);
      }).detach();
    } catch (const std::system_error&) {
      shared_->workers.erase(sender);
      return false;
    }
  }
  SendWorker& worker = shared_->workers.at(sender);
  if (worker.queued_bytes >= kMaxQueuedBytes) return false;
  const auto has_work = worker.queue.empty() ? worker.has_work : nullptr;
  worker.queue.push_back({address, mad, timeout});
  worker.queued_bytes += get_queue_cost(mad);
  lock.unlock();
  if (has_work) has_work->raise();
  return true;
}

int SendWorkers::get_fd() const { return shared_->received_event.get_fd(); }

size_t SendWorkers::poll(std::span<WirePacket> packets) {
  const std::scoped_lock lock(shared_->mutex);
  std::deque<WirePacket>& received = shared_->received;
  size_t count = 0;
  for (; count < packets.size() && !received.empty(); received.pop_front()) {
    packets[count++] = std::move(received.front());
  }
  if (count > 0 && received.empty() && shared_->resolved.empty()) shared_->received_event.clear();
  return count;
}

std::optional<WirePacket> SendWorkers::pop_resolved() {
  const std::scoped_lock lock(shared_->mutex);
  std::deque<WirePacket>& resolved = shared_->resolved;
  if (resolved.empty()) return std::nullopt;
  WirePacket response = std::move(resolved.front());
  resolved.pop_front();
  if (resolved.empty() && shared_->received.empty()) shared_->received_event.clear();
  return response;
}

}  // namespace madtun
