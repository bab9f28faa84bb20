// The multicast memberships of a process's ids. A VF's driver joins each group once, regardless of
// the number of its members.
#pragma once

#include <map>
#include <set>

#include "guest/rdmacm/ucma/id_table.hpp"
#include "guest/rdmacm/ucma/link_driver.hpp"

namespace madtun::rdmacm {

class Multicast {
 public:
  struct Member {
    uint32_t id_handle = 0;
    uint64_t uid = 0;  // librdmacm's pointer to the membership.
    uint32_t group_handle = 0;
    JoinRequest request;
    enum class State : uint8_t { joining, joined, failed } state = State::joining;
    uint32_t posted_event_count = 0;
  };

  Multicast(Host& host, IdTable& ids) : host_(host), ids_(ids) {}

  // Returns the member's handle, or an errno. MULTICAST_JOIN or MULTICAST_ERROR follows.
  std::expected<uint32_t, int> join(CmId& id, const SocketAddress& group, uint64_t uid,
                                    bool is_send_only);
  // Returns null if there is no such member.
  const Member* find_member(uint32_t handle) const;
  // Erases the member and its queued events. Returns the number of its events that were read.
  uint32_t leave(uint32_t handle);
  // Ends the id's memberships, and keeps their handles valid until erase_members().
  void end_memberships(const CmId& id);
  void erase_members(CmId& id);

  // The result of LinkDriver::join_group(). The error is an errno, and may follow a success.
  void on_join_result(uint32_t group_handle, std::expected<McMemberRecord, int> record);
  size_t count_entries() const { return members_.size() + groups_.size(); }

 private:
  struct Group {
    LinkDriver* driver;
    Gid mgid;  // Zero until the SA has assigned one, if the request had none.
    uint8_t join_state;
    std::optional<McMemberRecord> record;  // Empty until the join has succeeded.
    std::set<uint32_t> members;            // Those that have not failed.
  };

  uint32_t find_or_join_group(LinkDriver& driver, const JoinRequest& request);
  void complete_join(uint32_t handle, const McMemberRecord& record);
  void fail_member(uint32_t handle, int error);
  void end_membership(uint32_t handle);
  void post_event(uint32_t handle, rdma_ucm_event_resp event);

  Host& host_;
  IdTable& ids_;
  // Both by handle.
  std::map<uint32_t, Member> members_;
  std::map<uint32_t, Group> groups_;
  uint32_t last_member_handle_ = 0;
  uint32_t last_group_handle_ = 0;
};

}  // namespace madtun::rdmacm
