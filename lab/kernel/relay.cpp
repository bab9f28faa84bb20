// madtun-relay NAME: makes the node $SIM_HOST of ibsim an adapter of this kernel, called NAME.
//
// It emulates the adapter's firmware and link. It copies the simulated port's attributes and tables
// into the madproxy module, and forwards MADs between the module's QPs and ibsim. It is the node's
// only listener, so the kernel receives every request. The adapter is removed when it exits.
//
// ibsim ignores an SM's ClientReregister, so SIGUSR1 raises that event instead.
#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "lab/kernel/module/madproxy.h"
#include "lab/kernel/rmpp.hpp"
#include "lab/sim/sim_link.hpp"
#include "mad/sa_records.hpp"
#include "os/fd.hpp"

namespace madtun {
namespace {

// ibsim has no events, so the port is read this often.
constexpr Duration kRefreshInterval = 250ms;

// ibsim follows a directed route from a hop pointer of zero, and leaves the pointer undefined.
void set_hop_pointer(MadHeader& header, uint8_t pointer) {
  header.class_specific = static_cast<uint16_t>(pointer << 8 | (header.class_specific & 0xff));
}

class Relay : Link::Receiver {
 public:
  explicit Relay(std::string name) : name_(std::move(name)) {
    if (!link_->listen({})) throw std::runtime_error("another process listens on this node");
  }

  void run() {
    const Fd stop = catch_signals({SIGTERM, SIGINT});
    const Fd reregister = catch_signals({SIGUSR1});
    refresh_port(true);
    std::puts("ready");
    std::fflush(stdout);
    std::array<pollfd, 4> fds{{{stop.get(), POLLIN, 0},
                               {reregister.get(), POLLIN, 0},
                               {link_->get_fd(), POLLIN, 0},
                               {device_.get(), POLLIN, 0}}};
    while (fds[0].revents == 0) {
      if (signalfd_siginfo signal{};
          fds[1].revents != 0 && read(reregister.get(), &signal, sizeof signal) > 0) {
        ++reregistration_count_;
      }
      if (Clock::now() >= next_refresh_) refresh_port(false);
      for (madproxy_datagram datagram{}; read(device_.get(), &datagram, sizeof datagram) > 0;)
        send_to_fabric(datagram);
      link_->poll(*this, true);
      poll(fds.data(), fds.size(), link_->arm() ? to_poll_timeout(next_refresh_) : 0);
    }
  }

 private:
  void refresh_port(bool aliases_changed) {
    const Port port = link_->get_adapter().port;
    madproxy_port next{.node_guid = htobe64(port.node_guid.value()),
                       .system_guid = htobe64(port.system_guid.value()),
                       .subnet_prefix = htobe64(port.subnet_prefix),
                       .guids = {htobe64(port.guid.value())},
                       .capabilities = port.capabilities,
                       .lid = port.lid.value(),
                       .sm_lid = port.sm_lid.value(),
                       .state = static_cast<uint8_t>(port.state),
                       .physical_state = port.physical_state,
                       .lmc = port.lmc,
                       .sm_sl = port.sm_sl,
                       .reregistration_count = reregistration_count_};
    name_.copy(next.name, sizeof next.name - 1);
    for (size_t index = 0; index < std::min(port.pkeys.size(), std::size(next.pkeys)); ++index) {
      next.pkeys[index] = port.pkeys[index].value();
    }
    if (port.is_active()) {  // Otherwise the SA is unreachable.
      const std::vector<Gid>& gids = link_->get_gids(aliases_changed);
      for (size_t index = 1; index < std::min(gids.size(), std::size(next.guids)); ++index) {
        next.guids[index] = htobe64(gids[index].guid.value());
      }
    }
    if (ioctl(device_.get(), MADPROXY_SET_PORT, &next) < 0) throw_errno("cannot set up " + name_);
    rmpp_.erase_expired_transfers(Clock::now());
    next_refresh_ = Clock::now() + kRefreshInterval;
  }

  void send_to_fabric(const madproxy_datagram& datagram) {
    std::optional packet = GuestPacket{{{.lid = Lid(datagram.peer_lid),
                                         .qp = datagram.peer_qp,
                                         .sl = datagram.sl,
                                         .path_bits = datagram.path_bits,
                                         .has_grh = datagram.has_grh,
                                         .hop_limit = datagram.hop_limit,
                                         .traffic_class = datagram.traffic_class,
                                         .flow_label = datagram.flow_label,
                                         .gid = std::bit_cast<Gid>(datagram.peer_gid)},
                                        VirtualPkeyIndex(datagram.pkey_index),
                                        VirtualGidIndex(datagram.gid_index)},
                                       0ms,
                                       Mad(Bytes(datagram.mad))};
    if (packet->mad.is_rmpp()) packet = rmpp_.receive(*packet);
    if (!packet) return;
    MadHeader& header = packet->mad.header();
    if (header.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE && !header.is_response()) {
      set_hop_pointer(header, 0);
    }
    if (const int error = link_->send(*packet)) {
      std::fprintf(stderr, "madtun-relay: a MAD was not sent: %s\n", std::strerror(error));
    }
  }

  void on_receive(GuestPacket& packet) override {
    MadHeader& header = packet.mad.header();
    // ibsim stores the sender's slot in a TID's top 16 bits, which a request must keep for its
    // response.
    if (header.is_response()) header.tid = Tid(header.tid.value() << 16 >> 16);
    if (header.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE) {
      const auto hop_count = static_cast<uint8_t>(header.class_specific);
      set_hop_pointer(header, header.is_response() ? std::min<uint8_t>(hop_count, 1) : hop_count);
    }
    // An alias that the SA has confirmed can be used at once, so the table must not lag behind.
    if (is_sa(header) && header.attr_id == GuidInfoRecord::kAttribute && !is_sa_table(header)) {
      refresh_port(true);
    }
    if (packet.mad.is_rmpp()) return rmpp_.send(std::move(packet));
    send_to_kernel(packet.address, packet.mad);
  }

  void send_to_kernel(const GuestAddress& from, const Mad& mad) const {
    const Peer& peer = from.peer;
    madproxy_datagram arrival{.local_qp = get_class_qp(mad.header().mgmt_class),
                              .peer_qp = peer.qp,
                              .flow_label = peer.flow_label,
                              .peer_lid = peer.lid.value(),
                              .pkey_index = from.pkey_index.value(),
                              .sl = peer.sl,
                              .path_bits = peer.path_bits,
                              .has_grh = peer.has_grh,
                              .gid_index = from.gid_index.value(),
                              .hop_limit = peer.hop_limit,
                              .traffic_class = peer.traffic_class};
    std::memcpy(arrival.peer_gid, &peer.gid, sizeof arrival.peer_gid);
    std::memcpy(arrival.mad, &mad.view<Octets<kMadSize>>(), sizeof arrival.mad);
    if (write(device_.get(), &arrival, sizeof arrival) < 0) {
      std::perror("madtun-relay: a MAD was not received");
    }
  }

  std::string name_;
  std::unique_ptr<SimulatedLink> link_ = open_simulated_link();
  Fd device_{open("/dev/madproxy", O_RDWR | O_CLOEXEC), "/dev/madproxy"};
  RmppEnd rmpp_{[this](const GuestAddress& from, const Mad& mad) { send_to_kernel(from, mad); }};
  Time next_refresh_;
  uint8_t reregistration_count_ = 0;
};

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: madtun-relay NAME\n", stderr);
    return 2;
  }
  try {
    madtun::Relay(argv[1]).run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "madtun-relay: %s\n", error.what());
    return 1;
  }
}
