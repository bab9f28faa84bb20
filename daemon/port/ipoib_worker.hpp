// The thread that owns a port's IPoIB QPs, one for each partition whose VFs have addresses.
//
// Creating a QP and attaching it to a group are commands to the adapter's firmware, which can
// block. The QPs also receive every IP broadcast of their partitions, and the routing thread gets
// only the ARP and neighbor discovery messages among them.
//
// Each partition's queue holds kMaxQueued packets in each direction, and drops the others.
#pragma once

#include <deque>
#include <mutex>
#include <thread>

#include "demux/ipoib/ipoib_delegate.hpp"
#include "os/fd.hpp"

namespace madtun {

class UdQp;

class IpoibWorker {
 public:
  static constexpr size_t kMaxQueued = 1024;

  struct Output {
    std::map<Partition, IpoibQpResult> results;
    std::vector<NeighborPacket> packets;
  };

  IpoibWorker();
  ~IpoibWorker();

  // An empty `config` closes the QP.
  void configure_qp(Partition partition, std::optional<IpoibQpConfig> config);
  void send_packet(const NeighborPacket& packet);

  // Readable while pop_output() has more to return.
  int get_fd() const { return has_output_.get_fd(); }
  // Returns a bounded number of packets, from each partition in turn.
  Output pop_output();

 private:
  struct Qp;
  using PacketQueues = std::map<Partition, std::deque<NeighborPacket>>;

  void run_thread();
  // Returns false if the thread must stop.
  bool read_configs(std::map<Partition, Qp>& qps);
  void apply_config(Partition partition, Qp& qp);
  void receive_packets(Partition partition, UdQp& qp);
  void send_queued_packets(Partition partition, UdQp& qp);

  EventFd has_input_, has_output_;
  std::mutex mutex_;  // Guards the next five members.
  bool is_stopping_ = false;
  std::map<Partition, std::optional<IpoibQpConfig>> new_configs_;
  std::map<Partition, IpoibQpResult> results_;
  PacketQueues unsent_packets_, received_packets_;
  std::thread thread_;
};

}  // namespace madtun
