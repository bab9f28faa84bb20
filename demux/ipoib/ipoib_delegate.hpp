// The side effects of address resolution on InfiniBand. No method may block or re-enter the router.
#pragma once

#include <expected>
#include <map>

#include "demux/ipoib/neighbor_message.hpp"
#include "demux/vf/vf.hpp"

namespace madtun {

// The desired state of a partition's UD QP.
struct IpoibQpConfig {
  // A change of any of these needs a new QP.
  struct Identity {
    Guid node_guid;
    std::optional<uint32_t> device_index;
    uint8_t port_number = 0;
    PhysicalPkeyIndex pkey_index;
    uint32_t qkey = 0;

    bool operator==(const Identity&) const = default;
  };

  Identity identity;
  std::map<Gid, Lid> groups;  // The MLID of each MGID to which it is attached.

  bool operator==(const IpoibQpConfig&) const = default;
};

// The number of the QP, or the reason why there is none.
using IpoibQpResult = std::expected<uint32_t, std::string>;

struct NeighborPacket {
  Partition partition;
  Peer peer;  // The source of a received packet, or the destination of one to send.
  NeighborMessage message;
};

class IpoibDelegate {
 public:
  virtual ~IpoibDelegate() = default;

  // Creates or updates the partition's QP. Router::on_ipoib_qp_changed() is called with the result,
  // and again after each later attempt if the result is an error.
  virtual void configure_qp(Partition partition, const IpoibQpConfig& config) = 0;
  virtual void close_qp(Partition partition) = 0;
  // The packet may be lost.
  virtual void send_packet(const NeighborPacket& packet) = 0;
  virtual void send_resolution(AttachmentId attachment, const AddressResolution& resolution) = 0;
};

}  // namespace madtun
