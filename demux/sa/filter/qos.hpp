// The parts of a path query that an SM's QoS policy depends on.
//
// A policy's rules match a query by its ends, service ID, QoS class and P_Key, and select a level.
// The level sets the path's SL, and can limit its MTU, its rate and its partition. So under a
// policy, a query cannot be changed without changing its response, and a missing path does not show
// that its ends share no partition.
#pragma once

#include "demux/sa/filter/deferred_query.hpp"

namespace madtun {

// PathRecord components.
inline constexpr uint64_t kPathServiceId = get_component_bit(0) | get_component_bit(1),
                          kPathRawTraffic = get_component_bit(6),
                          kPathQosClass = get_component_bit(14), kPathSl = get_component_bit(15);
// The SL, and the MTU, rate and packet lifetime with their selectors.
inline constexpr uint64_t kPathConstraints = get_component_bit(22) - kPathSl;

// Whether the SA reports that QoS is enabled. If not, it has no policy. The result is cached for
// all VFs.
MaybePending<bool> is_qos_enabled(DeferredQuery& deferred, Duration lifetime);

// Returns the path query without its service ID and QoS class, which only a policy reads.
SaQuery remove_qos_components(SaQuery query);

inline void set_path_sl(PathRecord& path, unsigned sl) {
  path.qosclass_sl = static_cast<uint16_t>((path.qosclass_sl & 0xfff0U) | sl);
}

}  // namespace madtun
