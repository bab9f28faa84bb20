// The records of an SA, and what OpenSM's CPU time would be for each request.
//
// Every host is a full member of the job's partition. The costs of queries were measured with
// OpenSM 3.3.23 on 2,148 nodes, and those that search the fabric scale with its size. The cost of a
// write is an estimate. tests/bench/fleet.py compares the totals with the real OpenSM.
#pragma once

#include <map>
#include <vector>

#include "mad/sa_records.hpp"
#include "mad/time.hpp"

namespace madtun::fleet {

inline constexpr Lid kModelSmLid{1};
inline constexpr Pkey kJobPkey{0x8100};

constexpr Lid get_host_lid(size_t host) { return Lid(static_cast<uint16_t>(host + 2)); }
// Slot 0 is the port's own GUID, and the others are its VFs'.
constexpr Guid get_host_guid(size_t host, size_t slot = 0) {
  return Guid(0x0200'0000'0000'0000 + ((host + 1) << 8) + slot);
}
constexpr Gid make_fleet_gid(Guid guid) { return Gid::make(kDefaultSubnetPrefix, guid); }

class ModelSa {
 public:
  struct HostRecords {
    GuidBlock guids{};
    std::map<std::pair<Guid, Gid>, McMemberRecord> memberships;  // By member and MGID.
  };

  explicit ModelSa(size_t host_count) : hosts_(host_count) { clear_records(); }

  // Replaces the request `mad`, which is from `host`, with its response. Returns the cost.
  Duration handle_request(size_t host, Mad& mad);
  // As an SM restart does.
  void clear_records();
  const HostRecords& get_records(size_t host) const { return hosts_.at(host); }

 private:
  Duration scale_by_size(Duration cost) const;
  std::optional<size_t> find_host(Guid guid) const;
  Duration handle_path_request(Mad& mad) const;
  Duration handle_guid_request(size_t host, Mad& mad);
  Duration handle_member_request(size_t host, Mad& mad);

  std::vector<HostRecords> hosts_;
};

}  // namespace madtun::fleet
