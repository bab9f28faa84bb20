#include "daemon/port/ipoib_worker.hpp"

#include <poll.h>

#include <ranges>

#include "async/backoff.hpp"
#include "os/thread.hpp"
#include "tunnel/verbs/ud_qp.hpp"

namespace madtun {
namespace {

constexpr uint32_t kIpoibReceiveDepth = 256, kIpoibSendDepth = 64, kMaxInfinibandMtu = 4096;
constexpr size_t kPacketsPerPartition = 16;  // For one pop_output().

// Returns true if `queue` was empty.
bool enqueue_packet(std::deque<NeighborPacket>& queue, const NeighborPacket& packet) {
  if (queue.size() < IpoibWorker::kMaxQueued) queue.push_back(packet);
  return queue.size() == 1;
}

}  // namespace

struct IpoibWorker::Qp {
  IpoibQpConfig config;
  std::optional<UdQp> ud_qp;
  Time configure_time = kNever;  // Of the next attempt to apply `config`.
  ExponentialBackoff backoff{100ms, 4s};
};

IpoibWorker::IpoibWorker() : thread_(start_thread("ipoib", [this] { run_thread(); })) {}

IpoibWorker::~IpoibWorker() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  has_input_.raise();
  thread_.join();
}

void IpoibWorker::configure_qp(Partition partition, std::optional<IpoibQpConfig> config) {
  const std::scoped_lock lock(mutex_);
  new_configs_[partition] = std::move(config);
  has_input_.raise();
}

void IpoibWorker::send_packet(const NeighborPacket& packet) {
  const std::scoped_lock lock(mutex_);
  if (enqueue_packet(unsent_packets_[packet.partition], packet)) has_input_.raise();
}

IpoibWorker::Output IpoibWorker::pop_output() {
  const std::scoped_lock lock(mutex_);
  Output output{std::exchange(results_, {})};
  for (auto& [partition, queue] : received_packets_) {
    for (size_t count = 0; count < kPacketsPerPartition && !queue.empty(); ++count) {
      output.packets.push_back(queue.front());
      queue.pop_front();
    }
  }
  std::erase_if(received_packets_, [](const auto& entry) { return entry.second.empty(); });
  if (received_packets_.empty()) has_output_.clear();
  return output;
}

void IpoibWorker::apply_config(Partition partition, Qp& qp) {
  const IpoibQpConfig::Identity& identity = qp.config.identity;
  IpoibQpResult result;
  try {
    if (!qp.ud_qp) {
      const QpAttributes attributes{identity.node_guid, identity.port_number,
                                    identity.pkey_index.value(), identity.qkey};
      qp.ud_qp.emplace(attributes, kIpoibReceiveDepth, kIpoibSendDepth, kMaxInfinibandMtu);
    }
    qp.ud_qp->set_groups(qp.config.groups);
    result = qp.ud_qp->get_number();
    qp.configure_time = kNever;
    qp.backoff.reset();
  } catch (const std::runtime_error& error) {
    result = std::unexpected(error.what());
    qp.configure_time = Clock::now() + qp.backoff.next_delay(0);
  }
  const std::scoped_lock lock(mutex_);
  results_[partition] = std::move(result);
  has_output_.raise();
}

void IpoibWorker::receive_packets(Partition partition, UdQp& qp) {
  qp.poll(Clock::now(), [&](const UdQp::ReceivedDatagram& datagram) {
    const std::optional<NeighborMessage> message = parse_neighbor_message(datagram.payload);
    if (!message) return;
    const std::scoped_lock lock(mutex_);
    if (enqueue_packet(received_packets_[partition], {partition, datagram.source, *message}))
      has_output_.raise();
  });
}

// A packet that finds no free send slot stays queued until a completion wakes the thread.
void IpoibWorker::send_queued_packets(Partition partition, UdQp& qp) {
  std::unique_lock lock(mutex_);
  // Only this thread removes a packet or a queue.
  for (auto& queue = unsent_packets_[partition]; !queue.empty(); queue.pop_front()) {
    const NeighborPacket packet = queue.front();
    lock.unlock();
    if (!qp.send_to(packet.peer, encode_neighbor_message(packet.message), Clock::now())) return;
    lock.lock();
  }
}

bool IpoibWorker::read_configs(std::map<Partition, Qp>& qps) {
  std::unique_lock lock(mutex_);
  if (is_stopping_) return false;
  const auto new_configs = std::exchange(new_configs_, {});
  for (const auto& [partition, config] : new_configs) {
    if (!config) unsent_packets_.erase(partition);
  }
  lock.unlock();
  for (const auto& [partition, config] : new_configs) {
    if (!config || qps[partition].config.identity != config->identity) qps.erase(partition);
    if (!config) continue;
    qps[partition].config = *config;
    qps[partition].configure_time = Time();
  }
  return true;
}

void IpoibWorker::run_thread() {
  for (std::map<Partition, Qp> qps; read_configs(qps); has_input_.clear()) {
    std::vector<pollfd> fds;
    Time deadline = kNever;
    for (auto& [partition, qp] : qps) {
      if (qp.configure_time <= Clock::now()) apply_config(partition, qp);
      if (qp.ud_qp) send_queued_packets(partition, *qp.ud_qp);
      fds.push_back({qp.ud_qp ? qp.ud_qp->get_fd() : -1, POLLIN, 0});
      deadline = std::min(
          {deadline, qp.configure_time, qp.ud_qp ? qp.ud_qp->get_next_deadline() : kNever});
    }
    fds.push_back({has_input_.get_fd(), POLLIN, 0});
    poll(fds.data(), fds.size(), to_poll_timeout(deadline));
    for (const auto& [entry, fd] : std::views::zip(qps, fds)) {
      auto& [partition, qp] = entry;
      if (qp.ud_qp && (fd.revents != 0 || qp.ud_qp->get_next_deadline() != kNever))
        receive_packets(partition, *qp.ud_qp);
      // The channel of a removed adapter reports an error until it is closed.
      if ((fd.revents & (POLLERR | POLLHUP)) != 0) {
        qp.ud_qp.reset();
        qp.configure_time = Clock::now() + qp.backoff.next_delay(0);
      }
    }
  }
}

}  // namespace madtun
