// The steps of RDMA-CM that are specific to InfiniBand.
//
// The service resolves an IP address to a GID, as IPoIB would. Paths and multicast memberships are
// ordinary SA requests, with the components of the kernel's cma.c, so the router filters them like
// any others.
#pragma once

#include "guest/rdmacm/ucma/sa_memberships.hpp"
#include "guest/rdmacm/ucma/shared_lookups.hpp"

namespace madtun::rdmacm {

class InfinibandDriver : public LinkDriver {
 public:
  // The delay before a failed resolution of an address is repeated.
  static constexpr Duration kAddressRetryDelay = 100ms;

  InfinibandDriver(Device& device, VfHost& vf, Host& host, IdTable& ids, Multicast& multicast)
      : device_(device),
        vf_(vf),
        ids_(ids),
        requests_(vf, host, timers_),
        memberships_(vf, requests_, multicast) {}

  int resolve_address(CmId& id, const GidEntry& source, Duration timeout) override;
  int resolve_route(CmId& id, Duration timeout) override;
  Path make_return_path(const GuestAddress& sender) override;
  std::expected<JoinRequest, int> make_join_request(CmId& id, const SocketAddress& group,
                                                    bool is_send_only) override;
  void join_group(uint32_t group_handle, const JoinRequest& request) override {
    memberships_.join(group_handle, request);
  }
  void leave_group(uint32_t group_handle) override { memberships_.leave(group_handle); }

  // The reply to VfHost::resolve_address().
  void on_address_resolution(const AddressResolution& resolution);
  void on_sa_response(const Mad& response) { requests_.on_response(response); }
  // Call when port data has arrived. `is_new_tunnel` means that earlier requests are lost.
  void on_port_changed(bool is_new_tunnel);
  // Fails every pending resolution with ENODEV.
  void on_device_removed();
  // Call before the id is erased.
  void cancel_resolution(const CmId& id);

  void run_expired_timers() { timers_.run_expired(vf_.get_time()); }
  Time get_next_deadline() const { return timers_.get_next_deadline(); }
  size_t count_entries() const;

 private:
  // The components of a PathRecord Get.
  struct PathQuery {
    Gid source;
    Gid destination;
    uint64_t service_id;
    uint16_t pkey;
    bool has_qos_class;  // Otherwise `service_class` is the traffic class.
    uint8_t service_class;

    Mad make_request() const;
    auto operator<=>(const PathQuery&) const = default;
  };

  void update_local_gid(CmId& id);
  void complete_address(CmId& id, const Gid& source, const Gid& remote_gid);
  void repeat_address_requests();
  void wait_for_path(const CmId& id, Duration timeout);
  void complete_route(CmId& id, const std::expected<PathRecord, int>& record);

  Device& device_;
  VfHost& vf_;
  IdTable& ids_;
  TimerQueue timers_;
  SaRequests requests_;
  SaMemberships memberships_;

  SharedLookups<Gid, Gid> addresses_{timers_, [](const Gid& /*address*/) {}};
  std::set<Gid> failed_addresses_;  // To be requested again.
  CallbackTimer address_retry_timer_{timers_, [this] { repeat_address_requests(); }};

  std::map<PathQuery, uint32_t> path_request_ids_;
  SharedLookups<PathQuery, PathRecord> paths_{
      timers_, [this](const PathQuery& query) {
        requests_.cancel(path_request_ids_.extract(query).mapped());
      }};
};

}  // namespace madtun::rdmacm
