// The process's multicast memberships at the SA, for one VF on InfiniBand.
//
// The router may complete a Set later than a Delete that follows it. So a group has at most one
// outstanding request for each join state: a leave waits for its join, and a join for an earlier
// leave.
#pragma once

#include "guest/rdmacm/ucma/multicast.hpp"
#include "guest/rdmacm/ucma/sa_requests.hpp"

namespace madtun::rdmacm {

class SaMemberships {
 public:
  // The kernel makes four attempts of 3 s.
  static constexpr Duration kRequestTimeout = 12s;

  SaMemberships(VfHost& vf, SaRequests& requests, Multicast& multicast)
      : vf_(vf), requests_(requests), multicast_(multicast) {}

  // See LinkDriver.
  void join(uint32_t group_handle, const JoinRequest& request);
  void leave(uint32_t group_handle);
  // The router ends a process's memberships with its tunnel, and a VF's with its GID.
  void on_port_changed(bool is_new_tunnel);
  size_t count_entries() const { return memberships_.size(); }

 private:
  enum class State : uint8_t { queued, joining, joined, refused, leaving };

  struct Membership {
    JoinRequest request;
    State state = State::queued;
    bool is_abandoned = false;  // leave() was called.
  };

  void start_queued_joins(const McMemberRecord& record);
  void send_join(uint32_t handle, Time deadline);
  void on_join_response(uint32_t handle, const SaRequests::Result& response);
  void erase(uint32_t handle);

  VfHost& vf_;
  SaRequests& requests_;
  Multicast& multicast_;
  std::map<uint32_t, Membership> memberships_;  // By the group's handle.
};

}  // namespace madtun::rdmacm
