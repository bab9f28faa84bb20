// A tenant's PathRecord queries.
//
// Without a P_Key component, the SA selects any partition that the two physical ports share. So the
// query is sent for each of the VF's partitions in order, until the destination is found. The path
// cache contains these per-partition queries. Under QoS an added P_Key can change the response, so
// the query is first sent unchanged, and the others only replace a partition that the VF lacks.
//
// At job launch, a process queries the path to every host, one at a time. The SA computes the same
// records as one table at a fraction of the cost. So PathPrefetcher counts the queries that differ
// only in their destination, or without QoS also in their service ID and QoS class, and decides
// when that table serves the others. A destination that is not in the table may be newer than the
// table, so it is queried individually before the guest receives "no records".
#pragma once

#include "demux/sa/filter/deferred_query.hpp"
#include "demux/sa/filter/path_prefetcher.hpp"

namespace madtun {

// Adds the VF's GID as SGID if there is no source, and at each end that has only the shared LID.
Mad add_vf_gids(const Port& port, const Vf& vf, Mad query);

// Returns the response to `query`, which must come from add_vf_gids().
MaybePending<Mad> find_paths(const Context& context, DeferredQuery& deferred,
                             PathPrefetcher& prefetcher, const Mad& query);

}  // namespace madtun
