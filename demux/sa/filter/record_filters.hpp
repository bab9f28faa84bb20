// Filters for a tenant's SA queries, except PathRecord. A record type without a filter is refused.
#pragma once

#include "demux/sa/filter/tenant_view.hpp"

namespace madtun {

bool has_filter(uint16_t attribute);

// Swaps the VF's GUIDs and the physical port's in `query`, and sets its method to GetTable. A
// second call restores the GUIDs.
void translate_query(const Port& port, const Vf& vf, Mad& query);

// Appends the visible records of `response` to `table`. Returns the number of hidden records.
size_t filter_records(TenantView& view, const Mad& query, const Mad& response, Mad& table);

// The SA matches a Get against all records that are visible to the physical port, so a tenant's Get
// is sent as a GetTable. These two build the response for `guest_method` from the visible records.
Mad make_empty_table(const Mad& query, Status status);
void finish_table(Mad& table, uint8_t guest_method);

}  // namespace madtun
