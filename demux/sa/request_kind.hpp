// The kinds of SA request that a guest can send. Every step after admission switches on the kind.
#pragma once

#include "demux/routed_mad.hpp"

namespace madtun {

enum class SaRequestKind : uint8_t {
  pass_through,  // An unfiltered query: ClassPortInfo, or any with `sa` open.
  query,         // A tenant's query for records that have a filter.
  path,          // A tenant's path query.
  join,          // A tenant's join with a nonzero MGID. The group is queried first.
  write,         // Any other Set or Delete of a membership or a service record.
  subscribe,
  report_response,
  unfiltered_query,  // Refused, as is other_write.
  other_write,
};

SaRequestKind classify_request(const Vf& vf, const Mad& request);

}  // namespace madtun
