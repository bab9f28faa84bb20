// The equivalent of the kernel's rdma_ucm and rdma_cm modules for one process. Ucma checks the
// stage of an id, binds it and selects its VF. That VF's Device does the rest.
//
// Like the CM, it does no I/O and reads no clock, and all output goes to the Host and the VfHosts.
#pragma once

#include "guest/rdmacm/ucma/source_selection.hpp"

namespace madtun::rdmacm {

class Ucma {
 public:
  static constexpr uint32_t kMaxBacklog = 1024;

  explicit Ucma(Host& host) : host_(host) {}

  // `vf` is not called until this has returned.
  Device& add_device(VfHost& vf);
  IdTable& get_ids() { return ids_; }
  Multicast& get_multicast() { return multicast_; }

  // Destroys the channel's ids.
  void close_channel(ChannelId channel) { ids_.erase_channel(channel); }
  // Posts DEVICE_REMOVAL to each id that has `device`. A wildcard listener has none.
  void on_device_removed(Device& device);
  // Call when port data has arrived. `is_new_tunnel` means that earlier requests are lost.
  void on_port_changed(Device& device, bool is_new_tunnel);

  // Each returns zero, or the errno that the kernel would return.
  int set_reuses_address(CmId& id, bool is_enabled);
  int set_af_only(CmId& id, bool is_af_only);
  int bind(CmId& id, const SocketAddress& address, bool is_ephemeral = false);
  int listen(CmId& id, uint32_t backlog);
  int resolve_address(CmId& id, const std::optional<SocketAddress>& source,
                      const SocketAddress& destination, Duration timeout);
  int resolve_route(CmId& id, Duration timeout);
  int set_path(CmId& id, const PathRecord& record);
  // Returns the member's handle, or an errno.
  std::expected<uint32_t, int> join_multicast(CmId& id, const SocketAddress& group, uint64_t uid,
                                              bool is_send_only);

  // The total size of the tables. It is zero once the channels are closed, the timers have expired
  // and the neighbour lookups have ended.
  size_t count_entries();

 private:
  std::expected<ServiceClaim, int> make_claim(const CmId& id, const SocketAddress& address);
  void release_resources(CmId& id);
  int rebind(CmId& id);

  Host& host_;
  PortTable ports_{host_};
  IdTable ids_{host_, [this](CmId& id) {
                 release_resources(id);
                 multicast_.erase_members(id);
               }};
  Multicast multicast_{host_, ids_};
  Devices devices_;
};

}  // namespace madtun::rdmacm
