// A tenant's Get of an MCMemberRecord or a ServiceRecord, for an SA that may ignore GetTable.
//
// The SA matches a Get against all records that are visible to the physical port. If another
// tenant's record also matched, the status would be "too many records", which hides this tenant's
// record and reveals the other. So one Get is sent for each P_Key that a visible record can have,
// and the responses are merged.
#pragma once

#include "demux/sa/filter/deferred_query.hpp"

namespace madtun {

MaybePending<Mad> query_each_partition(const Context& context, DeferredQuery& deferred,
                                       const Mad& query);

}  // namespace madtun
